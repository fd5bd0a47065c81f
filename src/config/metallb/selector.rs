//! Turns Kubernetes' structured label selectors into the text form that vipd's settings use.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::config::yaml::{Node, Value};

/// Requirements that must all hold, such as `rack=a,tier in (web,api)`. With none, it matches everything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Selector(pub String);

/// Selectors of which one must match. With none, everything matches.
pub type Selectors = BTreeSet<Selector>;

impl Selector {
    pub fn read(node: &Node) -> Result<Self, String> {
        let mut requirements = Vec::new();
        for (key, field) in pairs(node)? {
            match (key.as_str(), &field.value) {
                ("matchLabels", _) => {
                    for (key, value) in pairs(field)? {
                        requirements.push(format!("{}={}", label(key)?, label(value.as_text().unwrap_or_default())?));
                    }
                }
                ("matchExpressions", Value::List(expressions)) => {
                    requirements.extend(expressions.iter().map(requirement).collect::<Result<Vec<_>, _>>()?);
                }
                ("matchExpressions", Value::Null) => {}
                _ => return Err(SHAPE.into()),
            }
        }
        requirements.sort();
        Ok(Self(requirements.join(",")))
    }
}

/// The selectors without an empty one, which makes the others pointless.
pub fn simplified(selectors: Selectors) -> Selectors {
    if selectors.iter().any(|selector| selector.0.is_empty()) { Selectors::new() } else { selectors }
}

const SHAPE: &str = "A selector has a map under matchLabels, a list under matchExpressions, and nothing else.";

fn pairs(node: &Node) -> Result<&[(String, Node)], String> {
    match &node.value {
        Value::Map(pairs) => Ok(pairs),
        Value::Null => Ok(&[]),
        _ => Err(SHAPE.into()),
    }
}

fn requirement(expression: &Node) -> Result<String, String> {
    let key = label(expression.text("key").ok_or("An expression needs a key.")?)?;
    let values = expression.list("values").iter().map(|value| label(value.as_text().unwrap_or_default()));
    let values = values.collect::<Result<Vec<_>, _>>()?.join(",");
    match expression.text("operator") {
        Some("In") => Ok(format!("{key} in ({values})")),
        Some("NotIn") => Ok(format!("{key} notin ({values})")),
        Some("Exists") => Ok(key.to_owned()),
        Some("DoesNotExist") => Ok(format!("!{key}")),
        _ => Err("The operator is one of In, NotIn, Exists and DoesNotExist.".into()),
    }
}

/// Any other character could change the meaning of the text form.
fn label(text: &str) -> Result<&str, String> {
    match text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./".contains(letter)) {
        true => Ok(text),
        false => Err("A label has only letters, digits and the characters - _ . /".into()),
    }
}

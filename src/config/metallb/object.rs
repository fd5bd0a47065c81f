//! One Kubernetes object of the input, and typed access to its fields.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::selector::{Selector, Selectors};
use crate::config::translation::{Place, Remarks};
use crate::config::yaml::{Node, Value};
use crate::config::{ConfigError, parse, quoted};

pub struct Object<'a> {
    file: Arc<Path>,
    pub(super) node: &'a Node,
}

impl<'a> Object<'a> {
    /// The objects of a file, with those of the `List` that `kubectl get` prints.
    pub fn all_in(file: &Path, documents: &'a [Node]) -> Vec<Self> {
        let file: Arc<Path> = file.into();
        let nodes = documents.iter().flat_map(|document| document.list("items").iter().chain([document]));
        let is_object = |node: &&Node| node.text("kind").or(node.text("apiVersion")).is_some();
        nodes.filter(is_object).map(|node| Self { file: file.clone(), node }).collect()
    }

    /// Whether it holds settings of MetalLB's. Calico has a `BGPPeer` too, so the API group decides.
    pub fn is_metallbs(&self) -> bool {
        let group = self.node.text("apiVersion").and_then(|version| version.split('/').next());
        let is_old_config = self.node.text("data.config").is_some_and(|config| config.contains("address-pools:"));
        let has_settings = !["Status", "State", "List"].iter().any(|ending| self.kind().ends_with(ending));
        (matches!(group, Some("metallb.io" | "frrk8s.metallb.io")) && has_settings) || is_old_config
    }

    pub(super) fn kind(&self) -> &'a str {
        self.node.text("kind").unwrap_or_default()
    }

    pub(super) fn name(&self) -> &'a str {
        self.node.text("metadata.name").unwrap_or_default()
    }

    /// Where this field of the spec is, or the object if it lacks the field.
    pub(super) fn place(&self, field: &str) -> Place {
        self.place_of(self.field(field).unwrap_or(self.node))
    }

    fn place_of(&self, node: &Node) -> Place {
        Place { file: self.file.clone(), line: node.line }
    }

    /// A field of the spec, unless it is null or empty.
    pub(super) fn field(&self, field: &str) -> Option<&'a Node> {
        self.node.at("spec")?.at(field).filter(|node| match &node.value {
            Value::Null => false,
            Value::Text(text) => !text.is_empty(),
            Value::List(items) => !items.is_empty(),
            Value::Map(pairs) => !pairs.is_empty(),
        })
    }

    pub(super) fn get<T>(
        &self,
        field: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        self.field(field).map(|node| self.parse(field, node, &parse)).transpose()
    }

    pub(super) fn text(&self, field: &str) -> Result<Option<String>, ConfigError> {
        self.get(field, |text| Ok(text.to_owned()))
    }

    pub(super) fn switch(&self, field: &str) -> Result<bool, ConfigError> {
        Ok(self.get(field, parse::boolean)?.unwrap_or(false))
    }

    /// MetalLB takes 0 to mean that a number is not set.
    pub(super) fn number(&self, field: &str) -> Result<Option<u32>, ConfigError> {
        Ok(self.get(field, parse::number(0..=u32::MAX))?.filter(|number| *number != 0))
    }

    pub(super) fn list<T>(
        &self,
        field: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, ConfigError> {
        self.items(field).iter().map(|node| self.parse(field, node, &parse)).collect()
    }

    pub(super) fn texts(&self, field: &str) -> Result<Vec<String>, ConfigError> {
        self.list(field, |text| Ok(text.to_owned()))
    }

    pub(super) fn selectors(&self, field: &str) -> Result<Selectors, ConfigError> {
        let read = |node| {
            Selector::read(node)
                .map_err(|why| self.place_of(node).error(format!("{self} has a wrong selector in {field}")).note(why))
        };
        self.items(field).iter().map(read).collect()
    }

    fn items(&self, field: &str) -> &'a [Node] {
        match self.field(field) {
            Some(Node { value: Value::List(items), .. }) => items,
            other => other.map(std::slice::from_ref).unwrap_or_default(),
        }
    }

    fn parse<T>(&self, field: &str, node: &Node, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, ConfigError> {
        let place = self.place_of(node);
        let Some(text) = node.as_text() else {
            let fix = "If the file is a template, translate what `kubectl get -o yaml` prints.";
            return Err(place.error(format!("{field} of {self} is not a plain value")).note(fix));
        };
        parse(text.trim()).map_err(|why| place.error(format!("{field} of {self} cannot be {}", quoted(text))).note(why))
    }

    /// Reports the field as not carried over, if it is set.
    pub(super) fn lose(&self, field: &str, why: &str, remarks: &mut Remarks) {
        if self.field(field).is_some_and(|node| node.as_text().is_none_or(|text| parse::boolean(text) != Ok(false))) {
            remarks.lose(&self.place(field), &format!("{field} of {self}"), why);
        }
    }

    /// Reports every field under `parent` but these, which are separated by spaces.
    pub(super) fn lose_unknown(&self, parent: &str, known: &str, remarks: &mut Remarks) {
        let Some(Node { value: Value::Map(pairs), .. }) = self.node.at(parent) else { return };
        for (field, node) in pairs.iter().filter(|(field, _)| !known.split(' ').any(|known| known == field)) {
            remarks.lose(&self.place_of(node), &format!("{field} of {self}"), "vipd does not know this field.");
        }
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.kind(), self.name())
    }
}

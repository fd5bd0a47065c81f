//! Finds how kube-vip is started in a manifest: a Pod, a DaemonSet or the like, among other objects.

use std::path::Path;

use super::{Invocation, table};
use crate::config::error::ConfigError;
use crate::config::yaml::Node;

/// The kernel starts no program with a longer argument or variable.
const MAX_VALUE_BYTES: usize = 128 << 10;

impl Invocation {
    /// `warnings` gains a line for each setting whose value the manifest does not hold.
    pub fn of_manifest(path: &Path, documents: &[Node], warnings: &mut Vec<String>) -> Result<Self, ConfigError> {
        let objects = documents.iter().flat_map(|document| document.list("items").iter().chain([document]));
        let containers = objects.flat_map(|object| {
            let pod = object.at("spec.template.spec").or_else(|| object.at("spec"));
            pod.into_iter().flat_map(move |pod| pod.list("containers").iter().map(move |found| (object, pod, found)))
        });
        let found: Vec<_> = containers.filter(|(.., container)| is_kube_vip(container)).collect();
        let [(object, pod, container)] = found[..] else {
            return Err(ConfigError::new(format!("{} has {} containers of kube-vip", path.display(), found.len()))
                .note("Give a Pod or DaemonSet with exactly one container that runs kube-vip's `manager`."));
        };

        let mut variables = Vec::new();
        for variable in container.list("env") {
            let Some(name) = variable.text("name") else { continue };
            if variable.at("valueFrom").is_none() {
                let value = expand(variable.text("value").unwrap_or_default(), &variables)?;
                variables.push((name.to_owned(), value));
            } else if table::row(name).is_some() || name.starts_with("VIPD_") || is_referred_to(name, container) {
                warnings.push(format!("{name} gets its value in the cluster (valueFrom), so it is left out."));
            }
        }
        if !container.list("envFrom").is_empty() {
            warnings.push("the variables of envFrom are not in the manifest, so they are left out.".into());
        }
        let has_account = object.text("kind") != Some("Pod") || pod.at("serviceAccountName").is_some();
        let namespace = object.text("metadata.namespace").filter(|_| has_account).map(str::to_owned);
        if has_account && namespace.is_none() {
            warnings.push("the manifest names no namespace, so the Lease is taken to be in cp_namespace.".into());
        }
        let mut arguments: Vec<String> =
            words(container).map(|word| expand(word, &variables)).collect::<Result<_, _>>()?;
        if let Some(position) = arguments.iter().position(|word| word == "manager") {
            arguments.remove(position);
        }
        Ok(Self { arguments, variables, namespace, annotations: None })
    }
}

/// Expands variables as the kubelet does: `$(NAME)` is an earlier variable if there is one, and `$$` is a dollar sign.
fn expand(mut text: &str, variables: &[(String, String)]) -> Result<String, ConfigError> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let value = |name| variables.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str());
        let reference = after.strip_prefix('(').and_then(|inner| inner.split_once(')'));
        let known = reference.and_then(|(name, rest)| Some((value(name)?, rest)));
        let (replacement, rest) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        expanded.extend([before, replacement]);
        text = rest;
        if expanded.len() > MAX_VALUE_BYTES {
            return Err(ConfigError::new("a variable or argument of the container expands to more than 128 KiB"));
        }
    }
    Ok(expanded + text)
}

fn is_referred_to(name: &str, container: &Node) -> bool {
    let values = container.list("env").iter().filter_map(|variable| variable.text("value"));
    values.chain(words(container)).any(|text| text.contains(&format!("$({name})")))
}

/// The container's arguments, without the program.
fn words(container: &Node) -> impl Iterator<Item = &str> {
    container.list("command").iter().skip(1).chain(container.list("args")).filter_map(Node::as_text)
}

/// Other programs have a `manager` too, so the container's name or its image must contain `vip` as well.
fn is_kube_vip(container: &Node) -> bool {
    let names = [container.text("name"), container.text("image")];
    names.iter().flatten().any(|name| name.contains("vip")) && words(container).any(|word| word == "manager")
}

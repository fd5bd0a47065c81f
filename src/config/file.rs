//! The YAML file: settings at the top, and perhaps a list of `groups` that inherit them.

use std::path::Path;
use std::sync::Arc;

use super::error::{ConfigError, nearest, quoted};
use super::keys::{self, Key, Scope, Shape};
use super::layer::{Entry, Layer, Origin};
use super::yaml::{self, Node, Value};
use super::{HookKind, checks, hooks, options};

const GROUPS: &str = "groups";
const MAX_GROUPS: usize = 256;
/// Far above the limit on pools. It only stops aliases from multiplying them before they are counted.
const MAX_POOL_ITEMS: usize = 1 << 16;

#[derive(Clone, Debug, Default)]
pub struct File {
    pub top: Layer,
    pub groups: Vec<Layer>,
}

impl File {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::of(path, &yaml::load(path)?)
    }

    /// Parses text that is not in a file. Errors call it `name`.
    pub fn parse(name: &Path, text: &str) -> Result<Self, ConfigError> {
        Self::of(name, &yaml::parse(name, text)?)
    }

    fn of(path: &Path, documents: &[Node]) -> Result<Self, ConfigError> {
        let reader = Reader { path: path.into() };
        match documents {
            [] => Ok(Self::default()),
            [document] => reader.file(document),
            [_, second, ..] => Err(reader
                .error(second, "a second YAML document")
                .note("Remove the `---`. Several groups go in a list under `groups:`.")),
        }
    }
}

struct Reader {
    path: Arc<Path>,
}

impl Reader {
    fn error(&self, node: &Node, what: &str) -> ConfigError {
        ConfigError::new(format!("{what} ({}, line {})", self.path.display(), node.line))
    }

    fn file(&self, document: &Node) -> Result<File, ConfigError> {
        let mut file = File::default();
        for (name, node) in self.pairs(document)? {
            match (name.as_str(), &node.value) {
                (GROUPS, Value::Null) => {}
                (GROUPS, Value::List(groups)) if groups.len() > MAX_GROUPS => {
                    return Err(self.error(node, "too many groups").note(format!("The most is {MAX_GROUPS}.")));
                }
                (GROUPS, Value::List(groups)) => {
                    file.groups = groups.iter().map(|group| self.group(group)).collect::<Result<_, _>>()?;
                }
                (GROUPS, _) => {
                    let fix = "Start each group with a dash: `- vip: 192.0.2.10`";
                    return Err(self.error(node, "groups is not a list").note(fix));
                }
                _ => file.top.entries.push(self.entry(self.key(name, node)?, node)?),
            }
        }
        Ok(file)
    }

    fn group(&self, group: &Node) -> Result<Layer, ConfigError> {
        let entries = self.pairs(group)?.iter().map(|(name, node)| {
            if name == GROUPS || keys::scope(self.key(name, node)?) == Scope::Process {
                let fix = "It is for the whole daemon. Move it to the top of the file.";
                return Err(self.error(node, &format!("{name} cannot be set in a group")).note(fix));
            }
            self.entry(self.key(name, node)?, node)
        });
        Ok(Layer { entries: entries.collect::<Result<_, _>>()?, ..Layer::default() })
    }

    fn pairs<'a>(&self, node: &'a Node) -> Result<&'a [(String, Node)], ConfigError> {
        match &node.value {
            Value::Map(pairs) => Ok(pairs),
            _ => Err(self
                .error(node, "expected settings")
                .note("Write each as a key, a colon, a space and a value: `vip: 192.0.2.10`")),
        }
    }

    fn key(&self, name: &str, node: &Node) -> Result<&'static Key, ConfigError> {
        match keys::all().find(|key| key.name == name) {
            Some(key) if *key == keys::CONFIG => {
                Err(self.error(node, "one file cannot name another").note("Remove the key `config`."))
            }
            Some(key) => Ok(key),
            None => {
                let fix = match nearest(name, keys::all().map(|key| key.name).chain([GROUPS])) {
                    Some(guess) => format!("Did you mean `{guess}`?"),
                    None => "The keys are the flags of `vipd run --help`, without the dashes in front.".to_owned(),
                };
                Err(self.error(node, &format!("unknown key {}", quoted(name))).note(fix))
            }
        }
    }

    fn entry(&self, key: &'static Key, node: &Node) -> Result<Entry, ConfigError> {
        let takes_several = matches!(key.shape, Shape::List | Shape::Files | Shape::Texts);
        let nodes = match &node.value {
            Value::List(nodes) if takes_several => nodes.as_slice(),
            _ => std::slice::from_ref(node),
        };
        let origin = Origin::File { path: self.path.clone(), line: node.line };
        if key.placeholder == keys::YAML && matches!(node.value, Value::List(_) | Value::Map(_)) {
            return Ok(Entry::new(key, [node.to_json().to_string().as_str()], origin));
        }
        if *key == keys::POOL {
            let mut pools = Vec::new();
            self.add_pools(node, "", &mut pools)?;
            return Ok(Entry::new(key, pools.iter().map(String::as_str), origin));
        }
        let texts = nodes.iter().map(|item| match &item.value {
            Value::Null => Ok(String::new()),
            Value::Text(text) => Ok(text.clone()),
            Value::Map(_) if *key == keys::CHECK => self.with_options(key, item, "target", checks::OPTIONS),
            Value::Map(_) if HookKind::ALL.iter().any(|kind| kind.key() == key) => {
                self.with_options(key, item, "command", hooks::OPTIONS)
            }
            Value::List(_) | Value::Map(_) => {
                let expected = if takes_several { "a value or a list of values" } else { "one value" };
                let fix = format!("Write `{}: {}`, in quotes if it has brackets or `: `.", key.name, key.placeholder);
                Err(self.error(item, &format!("{} takes {expected}", key.name)).note(fix))
            }
        });
        let mut entry = Entry::new(key, texts.collect::<Result<Vec<_>, _>>()?.iter().map(String::as_str), origin);
        entry.check_size()?;
        if let ("FILE", Some(directory)) = (key.placeholder, self.path.parent()) {
            for item in &mut entry.items {
                *item = directory.join(&item).to_string_lossy().into_owned();
            }
        }
        Ok(entry)
    }

    /// A check or a hook in the flag's form: `{target: "link:eth1", fall: 3}` becomes `fall=3 link:eth1`.
    fn with_options(
        &self,
        key: &Key,
        map: &Node,
        main: &'static str,
        options: &[&'static str],
    ) -> Result<String, ConfigError> {
        let (mut words, mut main_text) = (Vec::new(), None);
        for (name, node) in self.pairs(map)? {
            if name != main && !options.contains(&name.as_str()) {
                let fix = options::hint(name, &[&[main], options].concat());
                return Err(self.error(node, &format!("unknown key {} in {}", quoted(name), key.name)).note(fix));
            }
            match &node.value {
                Value::Null => {}
                Value::Text(text) if name == main => main_text = Some(text.trim().to_owned()),
                // Only a duration, such as `1m 30s`, may have a space.
                Value::Text(text)
                    if !text.trim().contains(char::is_whitespace) || humantime::parse_duration(text).is_ok() =>
                {
                    words.push(format!("{name}={}", String::from_iter(text.split_whitespace())));
                }
                _ => {
                    let fix = if name == main { "Write it as text, in quotes." } else { "Write one word." };
                    return Err(self.error(node, &format!("{name} cannot be several values")).note(fix));
                }
            }
        }
        words.push(main_text.ok_or_else(|| {
            self.error(map, &format!("{} has no {main}", key.name)).note(format!("Add `{main}: {}`", key.placeholder))
        })?);
        Ok(words.join(" "))
    }

    /// Adds the pools under this node, in the flag's form: `team-a: [192.0.2.16/28]` becomes `team-a=192.0.2.16/28`.
    fn add_pools(&self, node: &Node, prefix: &str, pools: &mut Vec<String>) -> Result<(), ConfigError> {
        match &node.value {
            Value::Null => Ok(()),
            Value::Text(text) => {
                let text = Vec::from_iter(text.split('-').map(str::trim)).join("-");
                let items = Entry::new(&keys::POOL, [text.as_str()], Origin::Default).items;
                if pools.len() + items.len() > MAX_POOL_ITEMS {
                    return Err(self.error(node, "too many pools").note("Write neighbouring addresses as one range."));
                }
                pools.extend(items.iter().map(|item| format!("{prefix}{item}")));
                Ok(())
            }
            Value::List(nodes) => nodes.iter().try_for_each(|node| self.add_pools(node, prefix, pools)),
            // Each pool gets a copy of its namespace's name.
            Value::Map(pairs) if pairs.iter().any(|(namespace, _)| namespace.len() > 63) => Err(self
                .error(node, "a pool's namespace is too long")
                .note("A namespace has up to 63 lower-case letters, digits and inner dashes.")),
            Value::Map(pairs) if prefix.is_empty() => {
                pairs.iter().try_for_each(|(namespace, node)| self.add_pools(node, &format!("{namespace}="), pools))
            }
            Value::Map(_) => Err(self
                .error(node, "a namespace's pool takes a value or a list of values")
                .note("Write `team-a: [192.0.2.16/28, 192.0.2.40-192.0.2.49]`")),
        }
    }
}

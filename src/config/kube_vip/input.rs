//! Reads kube-vip's settings by its own rules: a variable wins over a flag, and the file fills in what is still zero.

use std::cell::Cell;
use std::path::Path;

use super::Invocation;
use super::table::{self, FileKey, Row};
use crate::config::error::{ConfigError, nearest, quoted};
use crate::config::yaml::{self, Node, Value};

const NEED_SVC_ENABLE: [&str; 6] =
    ["svc_election", "svc_leasename", "svc_namespace", "lb_class_only", "lb_class_name", "lb_class_legacy_handling"];

/// Each use of these flags adds to a list. For any other flag, the last use counts.
const LIST_FLAGS: [&str; 2] = ["--bgppeers", "--etcdEndpoints"];

pub struct Setting {
    pub row: &'static Row,
    /// As the user wrote it.
    pub spelling: String,
    pub text: String,
    /// The passwords of the file's BGP peers, in order. They may hold the commas and colons that `text` is split at.
    pub passwords: Vec<Option<String>>,
    was_read: Cell<bool>,
}

impl Setting {
    fn new(row: &'static Row, spelling: &str, text: &str) -> Self {
        Self {
            row,
            spelling: spelling.to_owned(),
            text: text.to_owned(),
            passwords: Vec::new(),
            was_read: Cell::new(false),
        }
    }

    /// The text may be a password, so only a caller who knows that it is not may use this.
    pub fn invalid(&self, fix: &str) -> ConfigError {
        ConfigError::new(format!("{} cannot be {}", self.spelling, quoted(&self.text))).note(fix)
    }

    /// Whether a switch is true, or any other setting has a value.
    pub fn is_on(&self) -> Result<bool, ConfigError> {
        match self.text.as_str() {
            text if !self.row.is_switch => Ok(!text.is_empty()),
            text => switch(text).ok_or_else(|| self.invalid("Write true or false.")),
        }
    }

    pub fn integer(&self) -> Result<i64, ConfigError> {
        self.text.parse().map_err(|_| self.invalid("Write a whole number, with no unit."))
    }

    /// kube-vip's generator takes its peers from the flag, and its manager from the variable or the file. So the flag
    /// neither replaces those nor yields to them.
    fn is_peers_flag(&self) -> bool {
        self.spelling == "--bgppeers"
    }

    fn competes_with(&self, other: &Self) -> bool {
        self.row == other.row && self.is_peers_flag() == other.is_peers_flag()
    }

    fn is_zero(&self) -> bool {
        self.text == "0" || self.is_on() == Ok(false)
    }
}

/// Parses a boolean as Go does.
pub fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// The settings that were given: one for each row, or two for the BGP peers.
#[derive(Default)]
pub struct Input {
    settings: Vec<Setting>,
    /// One for each name that is not a setting, or that kube-vip would not read.
    pub warnings: Vec<String>,
}

impl Input {
    pub fn read(invocation: &Invocation) -> Result<Self, ConfigError> {
        let mut input = Self::default();
        input.read_flags(&invocation.arguments)?;
        if let Some(path) = input.text("--config-file").map(str::to_owned) {
            input.read_file(Path::new(&path))?;
        }
        input.read_variables(invocation);
        Ok(input)
    }

    /// Looks a setting up by any of its names in the table.
    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.all(name).next()
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &Setting> {
        let row = table::row(name);
        debug_assert!(row.is_some(), "{name} is not in the table");
        self.settings.iter().filter(move |setting| Some(setting.row) == row).inspect(|it| it.was_read.set(true))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).map(|setting| setting.text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn is_on(&self, name: &str) -> Result<bool, ConfigError> {
        self.get(name).map_or(Ok(false), Setting::is_on)
    }

    /// The settings that the translation has not read.
    pub fn unread(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|setting| !setting.was_read.get())
    }

    fn put(&mut self, setting: Setting) {
        self.settings.retain(|earlier| !earlier.competes_with(&setting));
        self.settings.push(setting);
    }

    fn read_flags(&mut self, arguments: &[String]) -> Result<(), ConfigError> {
        let mut arguments = arguments.iter().take_while(|argument| *argument != "--");
        while let Some(argument) = arguments.next() {
            if !argument.starts_with('-') {
                let hint = "A switch takes its value after an equals sign, as in --arp=false.";
                self.warnings.push(format!("an argument that is no flag is ignored, as in kube-vip. {hint}"));
                continue;
            }
            let (flag, attached) = match (argument.split_once('='), argument.split_at_checked(2)) {
                (Some((flag, text)), _) => (flag, Some(text)),
                (None, Some((short, text))) if short != "--" && !text.is_empty() => (short, Some(text)),
                (None, _) => (argument.as_str(), None),
            };
            let row = table::row(flag).ok_or_else(|| unknown_flag(flag))?;
            let text = attached.or(row.is_switch.then_some("true")).or_else(|| arguments.next().map(String::as_str));
            let text = text
                .ok_or_else(|| ConfigError::new(format!("{flag} has no value")).note(format!("Write {flag}=VALUE")))?;
            let mut setting = Setting::new(row, flag, text.trim());
            if LIST_FLAGS.contains(&flag)
                && let Some(earlier) = self.settings.iter().find(|known| known.row == row)
            {
                setting.text = format!("{},{text}", earlier.text);
            }
            self.put(setting);
        }
        Ok(())
    }

    fn read_variables(&mut self, invocation: &Invocation) {
        for row in table::rows() {
            match row.variables().find_map(|name| Some((name, invocation.variable(name)?))) {
                Some((name @ "config_file", _)) => {
                    self.warnings.push(format!("{name} is ignored, as in kube-vip. The flag --config-file works."));
                }
                Some((name, _)) if NEED_SVC_ENABLE.contains(&name) && invocation.variable("svc_enable").is_none() => {
                    self.warnings.push(format!("{name} is ignored without the variable svc_enable, as in kube-vip."));
                }
                Some((name, text)) => self.put(Setting::new(row, name, text)),
                None => {}
            }
        }
        let looks_meant =
            |name: &str| ["vip_", "cp_", "bgp_", "svc_", "lb_"].iter().any(|start| name.starts_with(start));
        for (name, _) in invocation.variables.iter().filter(|(name, _)| looks_meant(name) && table::row(name).is_none())
        {
            let guess = nearest(name, table::rows().flat_map(Row::variables));
            let hint = guess.map(|guess| format!(" Did you mean {guess}?")).unwrap_or_default();
            self.warnings.push(format!("{name} is ignored, as no kube-vip reads it.{hint}"));
        }
    }

    fn read_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        match yaml::load(path)?.first() {
            None => Ok(()),
            Some(node @ Node { value: Value::Map(_), .. }) => {
                self.read_keys(path, "", node);
                Ok(())
            }
            Some(_) => Err(ConfigError::new(format!("{} holds no settings", path.display()))
                .note("Write each as a key, a colon, a space and a value: `address: 192.0.2.10`")),
        }
    }

    /// Keys match in any case, and nested ones are joined by dots.
    fn read_keys(&mut self, path: &Path, key: &str, node: &Node) {
        let has_key = |row: &&Row| matches!(row.file_key, FileKey::Read(known) | FileKey::Unread(known) if known.eq_ignore_ascii_case(key));
        let spelling = format!("{key} ({}, line {})", path.display(), node.line);
        match (table::rows().find(has_key), &node.value) {
            (_, Value::Null) => {}
            (Some(row @ Row { file_key: FileKey::Read(_), .. }), value) => {
                let setting =
                    Setting { passwords: passwords(value), ..Setting::new(row, &spelling, &flatten(row, value)) };
                if !setting.is_zero()
                    && self.settings.iter().all(|flag| !flag.competes_with(&setting) || flag.is_zero())
                {
                    self.put(setting);
                }
            }
            (None, Value::Map(pairs)) => {
                for (inner, node) in pairs {
                    self.read_keys(path, format!("{key}.{inner}").trim_start_matches('.'), node);
                }
            }
            _ => self.warnings.push(format!("{spelling} is ignored, as kube-vip does not take it from a file.")),
        }
    }
}

/// A value of the file as its variable would spell it. Only the BGP peers are maps, and their passwords are left out.
fn flatten(row: &Row, value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Text(text) if row.is_switch => yaml_switch(text),
        Value::Text(text) => text.trim().to_owned(),
        Value::List(nodes) => nodes.iter().map(|node| flatten(row, &node.value)).collect::<Vec<_>>().join(","),
        Value::Map(pairs) => flatten_peer(pairs),
    }
}

fn flatten_peer(pairs: &[(String, Node)]) -> String {
    // Go cannot tell a zero from a field that was left out.
    let text = |name| field(pairs, name).map(str::trim).filter(|text| *text != "0").unwrap_or_default();
    let host = match (text("interface"), text("address")) {
        ("", address) if address.contains(':') => format!("[{address}]"),
        ("", address) => address.to_owned(),
        (link, _) => format!("unnumbered:{link}"),
    };
    let asn = field(pairs, "as").map_or("0", str::trim);
    let bfd = match text("bfdEnabled") {
        "" => String::new(),
        switch => {
            let times = ["bfdReceiveInterval", "bfdTransmitInterval", "bfdDetectMultiplier"].map(text).join(";");
            format!("{};{times}", yaml_switch(switch))
        }
    };
    // These go last, after a slash, where they may hold the colons of an IPv6 address.
    let [choice, ipv4, ipv6] = ["mpbgpNexthop", "mpbgpIPv4", "mpbgpIPv6"].map(text);
    let next_hops = format!("mpbgp_nexthop={choice};mpbgp_ipv4={ipv4};mpbgp_ipv6={ipv6}");
    format!("{host}:{asn}::{}:::{bfd}/{next_hops}", yaml_switch(text("multiHop")))
}

/// YAML has `yes` and `on` too.
fn yaml_switch(text: &str) -> String {
    crate::config::parse::boolean(text).map_or_else(|_| text.to_owned(), |is_on| is_on.to_string())
}

fn field<'a>(pairs: &'a [(String, Node)], name: &str) -> Option<&'a str> {
    pairs.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.as_text()
}

fn passwords(peers: &Value) -> Vec<Option<String>> {
    match peers {
        Value::Null => Vec::new(),
        Value::Text(text) => text.split(',').filter(|peer| !peer.trim().is_empty()).map(|_| None).collect(),
        Value::List(nodes) => nodes.iter().flat_map(|node| passwords(&node.value)).collect(),
        Value::Map(pairs) => vec![field(pairs, "password").map(str::to_owned)],
    }
}

fn unknown_flag(flag: &str) -> ConfigError {
    let fix = match nearest(flag, table::rows().flat_map(Row::names).filter(|name| name.starts_with("--"))) {
        Some(guess) => format!("Did you mean {guess}?"),
        None => "`vipd manager` takes kube-vip's flags. Give vipd's own settings as VIPD_* variables.".to_owned(),
    };
    ConfigError::new(format!("kube-vip has no flag {}", quoted(flag))).note(fix)
}

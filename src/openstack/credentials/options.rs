//! One cloud's options as text, and what they mean.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hyper::Uri;
use serde_json::{Value, json};

use super::{Credentials, Tls};
use crate::config::{ConfigError, Secret, parse, quoted};

/// Older names, and those of `cloud.conf`, with the names in use here.
const SYNONYMS: &[(&str, &str)] = &[
    ("tenant_id", "project_id"),
    ("tenant_name", "project_name"),
    ("tenant_domain_id", "project_domain_id"),
    ("tenant_domain_name", "project_domain_name"),
    ("user_name", "username"),
    ("region", "region_name"),
    ("endpoint_type", "interface"),
    ("os_endpoint_type", "interface"),
    ("ca_file", "cacert"),
    ("cert_file", "cert"),
    ("key_file", "key"),
    ("tls_insecure", "insecure"),
];

/// It holds secrets, and so is not `Debug`.
pub struct Options {
    origin: String,
    /// The directory of the file that the options came from.
    directory: Option<PathBuf>,
    values: BTreeMap<String, String>,
}

impl Options {
    pub fn new(origin: String, file: Option<&Path>) -> Self {
        Self { origin, directory: file.and_then(Path::parent).map(Path::to_owned), values: BTreeMap::new() }
    }

    /// An empty value is no value.
    pub fn set(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase().replace('-', "_");
        let name = SYNONYMS.iter().find(|(other, _)| *other == name).map_or(name.as_str(), |(_, name)| name);
        if !value.is_empty() {
            self.values.insert(name.to_owned(), value.to_owned());
        }
    }

    /// Takes from `other` what is not set here.
    pub fn fill_from(&mut self, mut other: Self) {
        other.values.append(&mut self.values);
        self.values = other.values;
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.secret(name).map(str::trim).filter(|value| !value.is_empty())
    }

    /// A password's outer spaces are part of it.
    fn secret(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>, ConfigError> {
        self.parsed(name, parse::boolean)
    }

    /// A relative path is tried beside the file that names it, and then in the working directory.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let path = self.get(name)?;
        if let Some((inside, home)) = path.strip_prefix("~/").zip(std::env::home_dir()) {
            return Some(home.join(inside));
        }
        let beside = self.directory.as_ref().map(|directory| directory.join(path));
        Some(beside.filter(|beside| beside.exists()).unwrap_or_else(|| path.into()))
    }

    fn parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, ConfigError> {
        let invalid =
            |text, why| ConfigError::new(format!("{name} cannot be {} in {}", quoted(text), self.origin)).note(why);
        self.get(name).map(|text| parse(text).map_err(|why| invalid(text, why))).transpose()
    }

    fn url(&self, name: &str) -> Result<Option<Uri>, ConfigError> {
        self.parsed(name, |text| parse::url(text, &["http", "https"], "https://cloud.example:5000/v3"))
    }

    fn lacks(&self, what: &str) -> ConfigError {
        ConfigError::new(format!("there is no {what} in {}", self.origin))
    }

    pub fn credentials(&self) -> Result<Credentials, ConfigError> {
        let auth_url = self.url("auth_url")?.ok_or_else(|| {
            let profile = if self.get("profile").is_some() { " vipd has no vendors' profiles built in." } else { "" };
            self.lacks("auth_url")
                .note(format!("Add Keystone's address, such as https://cloud.example:5000/v3.{profile}"))
        })?;
        let interfaces = ["public", "internal", "admin"].map(|name| (name, name));
        let interface = |text: &str| parse::choice(&interfaces)(text.trim_end_matches("URL"));
        let interface = self.parsed("network_interface", interface)?.or(self.parsed("interface", interface)?);
        Ok(Credentials {
            origin: self.origin.clone(),
            auth_url,
            login: Secret::new(json!({ "auth": self.login()? }).to_string()),
            region: self.get("region_name").map(str::to_owned),
            interface: interface.unwrap_or("public").to_owned(),
            network_endpoint: self.url("network_endpoint_override")?,
            tls: Tls {
                ca_file: self.path("cacert"),
                // One file may hold both.
                identity: self.path("cert").map(|cert| (cert.clone(), self.path("key").unwrap_or(cert))),
                insecure: self.switch("verify")? == Some(false) || self.switch("insecure")? == Some(true),
            },
        })
    }

    fn login(&self) -> Result<Value, ConfigError> {
        let named = self.get("auth_type").map(str::to_ascii_lowercase);
        let method = match named.as_deref().map(|name| name.trim_start_matches("v3")) {
            Some(method) => method,
            None if self.get("application_credential_secret").is_some() => "applicationcredential",
            None if self.get("token").is_some() && self.get("password").is_none() => "token",
            None => "password",
        };
        let identity = |method: &str, proof: Value| json!({ "methods": [method], method: proof });
        match method {
            // An application credential has a project of its own, and Keystone refuses a scope beside it.
            "applicationcredential" | "application_credential" => {
                Ok(json!({ "identity": identity("application_credential", self.application_credential()?) }))
            }
            "password" => {
                let mut user = self.user()?;
                user["password"] = self.required("password")?.into();
                Ok(json!({ "identity": identity("password", json!({ "user": user })), "scope": self.scope()? }))
            }
            "token" => {
                let token = json!({ "id": self.required("token")? });
                Ok(json!({ "identity": identity("token", token), "scope": self.scope()? }))
            }
            other => Err(ConfigError::new(format!(
                "vipd cannot log in with the auth_type {} of {}",
                quoted(other),
                self.origin
            ))
            .note("Use a password, a token, or best: openstack application credential create vipd")),
        }
    }

    fn required(&self, name: &str) -> Result<&str, ConfigError> {
        self.secret(name).ok_or_else(|| self.lacks(name).note("Add it there, or to a secure.yaml. vipd never prompts."))
    }

    fn application_credential(&self) -> Result<Value, ConfigError> {
        let secret = self.required("application_credential_secret")?;
        match (self.get("application_credential_id"), self.get("application_credential_name")) {
            (Some(id), _) => Ok(json!({ "id": id, "secret": secret })),
            (None, Some(name)) => Ok(json!({ "name": name, "user": self.user()?, "secret": secret })),
            (None, None) => Err(self.lacks("application_credential_id").note("Add it beside the secret.")),
        }
    }

    fn user(&self) -> Result<Value, ConfigError> {
        match (self.get("user_id"), self.get("username")) {
            (Some(id), _) => Ok(json!({ "id": id })),
            (None, Some(name)) => Ok(json!({ "name": name, "domain": self.domain("user_") })),
            (None, None) => {
                Err(self.lacks("username").note("Add username and password, or an application credential."))
            }
        }
    }

    fn scope(&self) -> Result<Value, ConfigError> {
        match (self.get("trust_id"), self.get("project_id"), self.get("project_name")) {
            (Some(id), ..) => Ok(json!({ "OS-TRUST:trust": { "id": id } })),
            (_, Some(id), _) => Ok(json!({ "project": { "id": id } })),
            (.., Some(name)) => Ok(json!({ "project": { "name": name, "domain": self.domain("project_") } })),
            _ => Err(self.lacks("project_name or project_id").note("Add that of the project which has the servers.")),
        }
    }

    /// The user's or the project's own domain, else the one given for both, else the other's, else Keystone's default.
    fn domain(&self, prefix: &str) -> Value {
        let given = [prefix, "", "default_", "user_", "project_"].into_iter().find_map(|prefix| {
            let by = |field: &str| Some(json!({ field: self.get(&format!("{prefix}domain_{field}"))? }));
            by("id").or_else(|| by("name"))
        });
        given.unwrap_or_else(|| json!({ "id": self.get("default_domain").unwrap_or("default") }))
    }
}

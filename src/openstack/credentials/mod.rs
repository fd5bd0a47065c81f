//! Finds credentials where OpenStack's own clients and Kubernetes' cloud provider keep them.
//!
//! Each source becomes [`Options`], under the names that `clouds.yaml` uses, and those become [`Credentials`].

mod cloud_conf;
mod clouds_yaml;
mod options;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use hyper::Uri;

use self::options::Options;
use crate::config::{CloudAccess, ConfigError, Secret, read};

/// The last of the places where `clouds.yaml` is looked for, and the one that a pod is given.
pub const SYSTEM_DIRECTORY: &str = "/etc/openstack";
const CLOUD_CONF: &str = "/etc/kubernetes/cloud.conf";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// Where they were found, in words.
    pub origin: String,
    pub auth_url: Uri,
    /// The body of Keystone's `POST /v3/auth/tokens`.
    pub login: Secret,
    pub region: Option<String>,
    /// `public`, `internal` or `admin`.
    pub interface: String,
    /// Neutron's address, in place of the catalog's.
    pub network_endpoint: Option<Uri>,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// Trusted besides the system's authorities.
    pub ca_file: Option<PathBuf>,
    /// The files of a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub insecure: bool,
}

/// What the search for credentials depends on, besides the settings.
pub struct Environment {
    /// The `OS_*` variables that are not empty.
    variables: BTreeMap<String, String>,
    directories: Vec<PathBuf>,
    cloud_conf: PathBuf,
}

impl Environment {
    pub fn of_this_process() -> Self {
        let text = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let homes = [env::var_os("XDG_CONFIG_HOME").map(PathBuf::from), env::home_dir().map(|at| at.join(".config"))];
        let homes = homes.into_iter().flatten().map(|home| home.join("openstack"));
        Self {
            variables: text.filter(|(name, value)| name.starts_with("OS_") && !value.is_empty()).collect(),
            directories: [".".into()].into_iter().chain(homes).chain([SYSTEM_DIRECTORY.into()]).collect(),
            cloud_conf: CLOUD_CONF.into(),
        }
    }

    /// Reads files, so it may block. `None` if nothing was named and there are none in the usual places.
    pub fn credentials(&self, access: &CloudAccess) -> Result<Option<Credentials>, ConfigError> {
        let Some(options) = self.options(access)? else { return Ok(None) };
        let mut credentials = options.credentials()?;
        credentials.tls.ca_file = access.ca_file.clone().or(credentials.tls.ca_file);
        Ok(Some(credentials))
    }

    fn options(&self, access: &CloudAccess) -> Result<Option<Options>, ConfigError> {
        let cloud = access.cloud.as_deref().or(self.variable("OS_CLOUD"));
        if let Some(file) = &access.credentials {
            return self.read(file, cloud).map(Some);
        }
        if cloud.is_none() && self.variable("OS_AUTH_URL").is_some() {
            let mut options = Options::new("the OS_* variables".into(), None);
            self.variables.iter().for_each(|(name, value)| options.set(&name["OS_".len()..], value));
            return Ok(Some(options));
        }
        match (self.find("OS_CLIENT_CONFIG_FILE", "clouds", None), cloud) {
            (Some(file), _) => clouds_yaml::read(&file, cloud, self).map(Some),
            (None, Some(cloud)) => {
                Err(ConfigError::new(format!("there is no clouds.yaml to find the cloud {cloud:?} in"))
                    .note(format!("Put it in {SYSTEM_DIRECTORY}, or name it: --openstack-credentials FILE")))
            }
            (None, None) => self.cloud_conf.exists().then(|| self.read(&self.cloud_conf, None)).transpose(),
        }
    }

    /// Reads a `cloud.conf` or a `clouds.yaml`, whatever the file's name.
    fn read(&self, file: &Path, cloud: Option<&str>) -> Result<Options, ConfigError> {
        let text =
            read::text(file).map_err(|why| ConfigError::new("cannot read the OpenStack credentials").note(why))?;
        match cloud_conf::has_global_section(&text) {
            true => cloud_conf::read(file, &text, self),
            false => clouds_yaml::read(file, cloud, self),
        }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// The file that `variable` names, else the first `STEM.yaml` that is `beside` another file or in a usual place.
    fn find(&self, variable: &str, stem: &str, beside: Option<&Path>) -> Option<PathBuf> {
        let directories = beside.and_then(Path::parent).into_iter().chain(self.directories.iter().map(AsRef::as_ref));
        let mut usual = directories.flat_map(|at| ["yaml", "yml", "json"].map(|end| at.join(format!("{stem}.{end}"))));
        self.variable(variable).map(PathBuf::from).or_else(|| usual.find(|file| file.exists()))
    }
}

/// The error for a command that needs credentials, when [`Environment::credentials`] found none.
pub fn none_found() -> ConfigError {
    ConfigError::new("found no OpenStack credentials")
        .note(format!("Set the OS_* variables, put a clouds.yaml in ~/.config/openstack or {SYSTEM_DIRECTORY},"))
        .note("or name a clouds.yaml or a cloud.conf: --openstack-credentials FILE")
}

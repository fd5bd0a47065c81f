//! The settings of `--balance`.

use super::keys::*;
use super::values::Values;
use super::{ConfigError, KubeAccess, parse, store};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Balance {
    /// The VIPs' port whose connections are spread.
    pub port: u16,
    pub access: KubeAccess,
    pub max_connections: usize,
}

impl Balance {
    /// Whether a connection that is not redirected reaches the local API server.
    pub fn shares_the_servers_port(&self) -> bool {
        self.port == self.access.port
    }
}

pub fn build(values: &Values) -> Result<Option<Balance>, ConfigError> {
    if !values.is_set(&BALANCE) || !values.switch(&BALANCE)? {
        return Ok(None);
    }
    let access = store::kube_access(values)?;
    if !access.control_plane {
        return Err(ConfigError::new(format!("{} is only for a control plane's VIP", values.spelling(&BALANCE)))
            .note("It spreads connections over the API servers. Add --control-plane, or leave it out."));
    }
    Ok(Some(Balance {
        port: values.get_or(&BALANCE_PORT, Some(&access.port.to_string()), parse::port)?,
        max_connections: values.get(&BALANCE_MAX_CONNECTIONS, parse::number(1..=500_000))?,
        access,
    }))
}

//! The settings of `--services-egress`.

use ipnet::IpNet;

use crate::config::keys::*;
use crate::config::values::Values;
use crate::config::{ConfigError, parse};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Egress {
    /// If either list is empty, it is learnt from the cluster.
    pub pod_networks: Vec<IpNet>,
    pub service_networks: Vec<IpNet>,
    pub kube_vip_table: Option<String>,
}

pub fn build(values: &Values) -> Result<Option<Egress>, ConfigError> {
    if !values.switch(&SERVICES_EGRESS)? {
        return Ok(None);
    }
    Ok(Some(Egress {
        pod_networks: values.list(&EGRESS_POD_NETWORK, parse::network)?,
        service_networks: values.list(&EGRESS_SERVICE_NETWORK, parse::network)?,
        kube_vip_table: values.optional(&KUBE_VIP_EGRESS_TABLE, parse::word(252))?,
    }))
}

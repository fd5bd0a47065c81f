//! Translates kube-vip's settings for Services.

use super::translate::Translator;
use crate::config::keys::*;
use crate::config::services::{KUBE_VIP_CLASS, NO_CLASS};
use crate::config::{ConfigError, PrefixLengths};

impl Translator<'_> {
    pub(super) fn services(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        // kube-vip ignores the Node's labels, and waits for an endpoint, ready or not.
        for key in [&SERVICES, &SERVICES_ON_EXCLUDED_NODES, &SERVICES_NEED_ENDPOINTS, &KUBE_VIP_UNREADY_ENDPOINTS] {
            self.set(key, "svc_enable", ["true"]);
        }
        self.set(&KUBE_VIP_FREE_SHARING, "svc_enable", ["true"]);
        self.copy_switch(&KUBE_VIP_SERVICE_LABELS, "enable_node_labeling")?;
        self.classes()?;
        self.egress();
        self.copy(&SERVICES_NAMESPACE, "svc_namespace");
        let uses_wireguard = input.is_on("vip_wireguard")?;
        if !uses_wireguard {
            self.copy(&SERVICES_INTERFACE, "vip_servicesinterface");
        }
        // Unlike kube-vip, vipd filters unless it is told not to.
        let filters = input.get("enable_service_security").map_or(Ok(true), |setting| setting.is_on())?;
        self.set(&SERVICES_PORT_FILTER, "enable_service_security", (!filters).then_some("false"));
        let writes = !input.is_on("disable_service_updates")?;
        self.set(&SERVICES_STATUS, "disable_service_updates", (!writes).then_some("false"));

        let (older_namespace, own_namespace) = self.lease_namespaces();
        self.set(&SERVICES_LEASE, "cp_namespace", [format!("{own_namespace}/vipd-services")]);
        if !input.is_on("vip_arp")? && !uses_wireguard {
            return Ok(());
        }
        if !uses_wireguard {
            self.copy_switch(&SERVICES_UPNP, "enable_upnp")?;
            let PrefixLengths { ipv4, ipv6 } = self.prefix_lengths()?;
            let from = if input.get("vip_subnet").is_some() { "vip_subnet" } else { "vip_cidr" };
            self.set(&SERVICES_PREFIX_LENGTH, from, ipv4.iter().chain(&ipv6).map(u8::to_string));
        }
        self.set(&KUBE_VIP_HOST_ANNOTATION, "svc_enable", writes.then_some("true"));
        if input.is_on("svc_election")? {
            self.set(&KUBE_VIP_SERVICE_ELECTION, "svc_election", ["all"]);
            return Ok(());
        }
        let on_demand = input.is_on("per_service_election_on_demand")?;
        self.set(&KUBE_VIP_SERVICE_ELECTION, "per_service_election_on_demand", on_demand.then_some("annotated"));
        let typed = input.text("svc_leasename").unwrap_or("plndr-svcs-lock");
        let (namespace, name) = typed.split_once('/').unwrap_or((own_namespace, typed));
        // Through v1.0.3, this Lease was in the namespace of the control plane's, if there was one.
        let has_moved = name == typed && namespace != older_namespace && input.is_on("cp_enable")?;
        let namespaces = [namespace].into_iter().chain(has_moved.then_some(older_namespace));
        self.set(&KUBE_VIP_SERVICES_LEASE, "svc_leasename", namespaces.map(|it| format!("{it}/{name}")));
        Ok(())
    }

    fn egress(&mut self) {
        self.set(&SERVICES_VLANS, "svc_enable", ["true"]);
        self.set(&SERVICES_EGRESS, "svc_enable", ["true"]);
        self.copy(&EGRESS_POD_NETWORK, "egress_podcidr");
        self.copy(&EGRESS_SERVICE_NETWORK, "egress_servicecidr");
        let table = self.input.text("instance_name").map_or("kube_vip".into(), |name| format!("kube_vip_{name}"));
        self.set(&KUBE_VIP_EGRESS_TABLE, "instance_name", [table]);
    }

    fn classes(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        // This is the one variable for which empty differs from unset.
        let variable = self.invocation.variables.iter().rfind(|(name, _)| name == "lb_class_name");
        let is_emptied = variable.is_some_and(|(_, value)| value.is_empty());
        let typed = input.get("lb_class_name").map_or(KUBE_VIP_CLASS, |setting| &setting.text);
        let class = Some(typed).filter(|class| !class.is_empty() && !is_emptied);
        let is_legacy = input.get("lb_class_legacy_handling").map_or(Ok(true), |setting| setting.is_on())?;
        let serves_classless = if is_legacy { !input.is_on("lb_class_only")? } else { class.is_none() };
        if class.is_none() && !serves_classless {
            return Err(ConfigError::new(
                "lb_class_only is true and lb_class_name is empty, so no Service would be served",
            )
            .note("Name the class, or remove lb_class_only."));
        }
        self.set(&SERVICES_CLASS, "lb_class_name", serves_classless.then_some(NO_CLASS).into_iter().chain(class));
        Ok(())
    }
}

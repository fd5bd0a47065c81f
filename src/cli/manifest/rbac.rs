//! The DaemonSet's service account, with no right that vipd does not use.

use std::collections::BTreeMap;

use super::quote::yaml;
use crate::config::{LeaseName, ObjectName, Services};

/// For a pool's `namespace-selector`.
const NAMESPACES_RULE: &str = "  - {apiGroups: [\"\"], resources: [namespaces], verbs: [list, watch]}\n";

/// For egress.
const PODS_RULE: &str = "  - {apiGroups: [\"\"], resources: [pods], verbs: [list]}\n";
const SERVICE_CIDRS_RULE: &str = "  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}\n";

pub struct Account<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
}

impl Account<'_> {
    /// Roles lie outside the account's namespace, so their names include it.
    fn role(&self, purpose: &str) -> String {
        yaml(&format!("{}:{}:{purpose}", self.namespace, self.name))
    }

    fn subjects(&self) -> String {
        format!("[{{kind: ServiceAccount, name: {}, namespace: {}}}]", yaml(self.name), yaml(self.namespace))
    }

    /// A Role and its binding. Each document ends with a separator.
    fn bound_role(&self, purpose: &str, namespace: &str, rules: &str) -> String {
        let (role, namespace, subjects) = (self.role(purpose), yaml(namespace), self.subjects());
        format!(
            "\
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{name: {role}, namespace: {namespace}}}
rules:
{rules}---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{name: {role}, namespace: {namespace}}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: {role}}}
subjects: {subjects}
---
"
        )
    }

    fn lease_roles(&self, purpose: &str, leases: &[LeaseName]) -> String {
        let mut names_by_namespace = BTreeMap::<_, Vec<_>>::new();
        for lease in leases {
            names_by_namespace.entry(&lease.namespace).or_default().push(yaml(&lease.name));
        }
        let roles = names_by_namespace.into_iter().map(|(namespace, names)| {
            let names = names.join(", ");
            let rules = format!(
                "  # Kubernetes cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{names}]
    verbs: [get, list, watch, update]
"
            );
            self.bound_role(purpose, namespace, &rules)
        });
        roles.collect()
    }

    fn config_map_role(&self, config_map: &ObjectName) -> String {
        let name = yaml(&config_map.name);
        let rules = format!(
            r#"  # The Secret has the BGP peers' passwords.
  - {{apiGroups: [""], resources: [configmaps, secrets], resourceNames: [{name}], verbs: [get, list, watch]}}
  - {{apiGroups: [""], resources: [events], verbs: [create]}}
"#
        );
        self.bound_role("config-map", &config_map.namespace, &rules)
    }

    pub fn wireguard_role(&self, secret: &ObjectName) -> String {
        let name = yaml(&secret.name);
        let rule = format!("  - {{apiGroups: [\"\"], resources: [secrets], resourceNames: [{name}], verbs: [get]}}\n");
        self.bound_role("wireguard", &secret.namespace, &rule)
    }

    pub fn render(&self, leases: &[LeaseName], labels_node: bool, services: Option<&Services>) -> String {
        let (account, namespace, subjects) = (yaml(self.name), yaml(self.namespace), self.subjects());
        let (lease_roles, role) = (self.lease_roles("lease", leases), self.role("discovery"));
        let labels_for_services = services.is_some_and(|services| services.labels_node);
        let node_verbs = if labels_node || labels_for_services { "list, watch, patch" } else { "list, watch" };
        let node_purpose = match leases {
            [_, ..] => ", and to know whether this is the only control-plane node",
            [] if labels_for_services => ", and to label the Nodes",
            // The Services' own role is then bound in one namespace, and so does not cover Nodes.
            [] if services.is_some_and(|services| services.namespace.is_some()) => ", and the Nodes' addresses",
            [] => "",
        };
        let node_rule = match node_purpose {
            "" => String::new(),
            _ => format!("  - apiGroups: [\"\"]\n    resources: [nodes]\n    verbs: [{node_verbs}]\n"),
        };
        // A role that is bound in one namespace does not allow Namespaces to be listed either.
        let selects_namespaces = services.is_some_and(|it| it.namespace.is_some() && it.may_select_namespaces());
        let namespaces = if selects_namespaces { NAMESPACES_RULE } else { "" };
        let has_egress = services.is_some_and(|it| it.namespace.is_some() && it.egress.is_some());
        let service_cidrs = if has_egress { SERVICE_CIDRS_RULE } else { "" };
        format!(
            r#"apiVersion: v1
kind: ServiceAccount
metadata: {{name: {account}, namespace: {namespace}}}
---
{lease_roles}# To find the other API servers{node_purpose}.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{name: {role}}}
rules:
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [list, watch]
{node_rule}{namespaces}{service_cidrs}---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{name: {role}}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {role}}}
subjects: {subjects}
"#
        )
    }

    /// To follow what [`Account::render`] gives.
    pub fn services_roles(&self, services: &Services) -> String {
        let mut leases =
            vec![services.lease.clone(), services.pools_lease(), services.subnets_lease(), services.settings_lease()];
        leases.extend_from_slice(&services.kube_vip.leases);
        let (lease_roles, role, subjects) =
            (self.lease_roles("services-lease", &leases), self.role("services"), self.subjects());
        let verbs = if services.kube_vip.names_host { "get, list, watch, update" } else { "get, list, watch" };
        let any_lease =
            "  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}\n";
        // Groups name their VIPs in their Leases.
        let group_leases = "  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}\n";
        let other_leases = if services.kube_vip.own_leases.is_some() { any_lease } else { group_leases };
        let selects_namespaces = services.namespace.is_none() && services.may_select_namespaces();
        let namespaces = if selects_namespaces { NAMESPACES_RULE } else { "" };
        let egress = match (&services.egress, &services.namespace) {
            (None, _) => String::new(),
            (Some(_), Some(_)) => PODS_RULE.into(),
            (Some(_), None) => [PODS_RULE, SERVICE_CIDRS_RULE].concat(),
        };
        let config_map_role = services.config_map.as_ref().map(|name| self.config_map_role(name)).unwrap_or_default();
        let (binding, place) = match &services.namespace {
            Some(namespace) => ("RoleBinding", format!(", namespace: {}", yaml(namespace))),
            None => ("ClusterRoleBinding", String::new()),
        };
        format!(
            r#"---
{lease_roles}{config_map_role}apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{name: {role}}}
rules:
  - {{apiGroups: [""], resources: [services], verbs: [{verbs}]}}
  - {{apiGroups: [""], resources: [services/status], verbs: [update]}}
  - {{apiGroups: [""], resources: [events], verbs: [create]}}
  - {{apiGroups: [""], resources: [nodes], verbs: [list, watch]}}
  - {{apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}}
{other_leases}{namespaces}{egress}---
apiVersion: rbac.authorization.k8s.io/v1
kind: {binding}
metadata: {{name: {role}{place}}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {role}}}
subjects: {subjects}
"#
        )
    }
}

//! Every setting of kube-vip from v0.4 to v1.2, and what vipd does with it.
//!
//! `docs/reference/kube-vip-settings.md` is made from this table: `UPDATE_DOCS=1 cargo test --lib docs`.

use FileKey::*;
use Treatment::*;

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    /// Its variables and then its flags, the current spelling of each first.
    names: &'static str,
    /// Its flag takes no separate value.
    pub is_switch: bool,
    pub file_key: FileKey,
    pub treatment: Treatment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKey {
    Read(&'static str),
    /// kube-vip accepts the key and does not act on it. vipd must not either, or the two would differ in one cluster.
    Unread(&'static str),
    NoKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// What it becomes.
    Honoured(&'static str),
    /// Why that is harmless.
    Ignored(&'static str),
    /// The feature that it turns on, a switch without which kube-vip would not act on it either, and what to use instead.
    Refused(&'static str, Option<&'static str>, &'static str),
}

impl Row {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split(' ')
    }

    pub fn variables(&self) -> impl Iterator<Item = &'static str> {
        self.names().filter(|name| !name.starts_with('-'))
    }
}

pub fn rows() -> impl Iterator<Item = &'static Row> {
    TABLE.iter().flat_map(|(_, rows)| *rows)
}

/// Looks a row up by a variable's name, or by a flag's with its dashes.
pub fn row(name: &str) -> Option<&'static Row> {
    rows().find(|row| row.names().any(|known| known == name))
}

const fn switch(names: &'static str, file_key: FileKey, treatment: Treatment) -> Row {
    Row { names, is_switch: true, file_key, treatment }
}

const fn value(names: &'static str, file_key: FileKey, treatment: Treatment) -> Row {
    Row { names, is_switch: false, file_key, treatment }
}

const PREFIX: Treatment = Honoured(
    "With ARP, the [prefix](networks.md#a-link-and-a-prefix-for-each-vip) of `--vip`, and `--services-prefix-length`",
);
const LINK_DOWN: Treatment = Ignored("vipd always hands the VIP over when its link goes down");
const UNUSED: Treatment = Ignored("kube-vip does not use it either");
const ZEBRA: Treatment = Refused(
    "Zebra",
    Some("bgp_enable"),
    "Name FRR's bgpd in `bgp_peers`, or use `vip_routingtable` in place of `bgp_enable` and let FRR redistribute that table",
);
const MIRRORING: Treatment = Refused(
    "traffic mirroring",
    None,
    "Mirror the link on the switch, or on each node with a `tc` filter whose action is `mirred egress mirror`",
);
const EQUINIX: Treatment = Refused(
    "the Equinix Metal API",
    None,
    "Use `bgp_enable` with `bgp_peers`, or with `annotation=metal.equinix.com` to read the peers from the Node",
);
const FOR_ZEBRA: Treatment = Ignored("it is only for Zebra");
const CLASS: Treatment = Honoured("`--services-class`");
const EITHER_ENDPOINTS: Treatment = Ignored("vipd reads EndpointSlices, or Endpoints if its role allows only those");
const FOR_EQUINIX: Treatment = Ignored("it is only for the Equinix Metal API");

#[rustfmt::skip]
pub static TABLE: &[(&str, &[Row])] = &[
    ("The VIP and the API", &[
        value("address --address", Read("address"), Honoured("`--vip`")),
        value("vip_address --vip", Read("vip"), Honoured("`--vip`, unless `address` is set")),
        value("vip_subnet --vipSubnet", Read("vipSubnet"), PREFIX),
        value("vip_cidr --cidr", NoKey, PREFIX),
        value("vip_interface --interface", Read("interface"), Honoured("`--interface`")),
        switch("vip_interfaceloglobal --loInterfaceGlobalScope", Unread("loInterfaceGlobalScope"),
            Honoured("`--global-scope`, with BGP or a routing table")),
        switch("vip_allow_interface_not_up --allowInterfaceNotUp",
            Unread("allowInterfaceNotUp"), Ignored("vipd always waits for a link that is down")),
        switch("vip_skipdad", Unread("skipDAD"), Ignored("vipd always skips DAD, and probes the link itself")),
        value("port --port", Unread("port"), Honoured("`--api-port`")),
        value("vip_nodename --nodeName", Read("nodeName"), Honoured("`--node-name`, in lower case")),
        switch("cp_enable --controlplane", Read("enableControlPlane"), Honoured("`--control-plane`")),
        value("cp_namespace --namespace -n", Unread("namespace"), Honoured("`--lease` or `--older-lease`")),
        switch("cp_detect --autodetectcp", Read("detectControlPlane"), Honoured("`--api-port 6443`")),
        value("kubernetes_addr", Unread("kubernetesAddr"), Honoured("`--api-server`")),
        value("k8s_config_file --k8sConfigPath", Unread("k8sConfigFile"), Honoured("`--kubeconfig`")),
        value("dns_mode --dnsMode", Unread("dnsMode"), Honoured("`--dns-family`")),
        value("config_file --config-file",
            Unread("configFile"), Honoured("The flag names the file. As in kube-vip, the variable does nothing")),
        value("vip_loglevel --log", Read("logging"), Honoured("`--log-level`")),
    ]),
    ("ARP", &[
        switch("vip_arp --arp", Read("enableARP"), Honoured("ARP and NDP are the default")),
        value("vip_arpRate", Unread("arpBroadcastRate"), Ignored("vipd paces its own announcements")),
        switch("vip_preserve_on_leadership_loss --preserveVipOnLeadershipLoss", Read("preserveVipOnLeadershipLoss"),
            Ignored("vipd keeps the VIP through an API outage, and hands it over otherwise")),
        switch("vip_loseleadership --loseLeadership", Unread("loseLeadership"), LINK_DOWN),
        value("vip_loseleadership_timeout_seconds --loseLeadershiptTimeoutSeconds",
            Unread("loseLeadershipTimeoutSeconds"), LINK_DOWN),
    ]),
    ("Election", &[
        switch("vip_leaderelection --leaderElection",
            Unread("enableLeaderElection"), Honoured("`--elect` with BGP. ARP mode always elects")),
        value("--leaderElectionType", Unread("leaderElectionType"), Honoured("Chooses the Lease or `--etcd`")),
        value("vip_leasename --leaseName", Unread("leaseName"), Honoured("`--lease` or `--etcd-election`")),
        value("vip_leaseduration --leaseDuration", Unread("leaseDuration"), Honoured("`--lease-duration`")),
        value("vip_renewdeadline --leaseRenewDuration", Unread("renewDeadline"), Honoured("`--lease-renew-deadline`")),
        value("vip_retryperiod --leaseRetry", Unread("retryPeriod"), Honoured("`--lease-renew-interval`")),
        value("vip_leaseannotations", Read("leaseAnnotations"), Ignored("kube-vip never writes them either")),
        switch("enable_node_labeling --enableNodeLabeling", Read("enableNodeLabeling"), Honoured("`--label-node`, and with Services `--kube-vip-service-labels`")),
    ]),
    ("etcd", &[
        value("--etcdEndpoints", Unread("etcd.endpoints"), Honoured("`--etcd`")),
        value("--etcdCACert", Unread("etcd.caFile"), Honoured("`--etcd-ca-file`")),
        value("--etcdCert", Unread("etcd.clientCertFile"), Honoured("`--etcd-cert-file`")),
        value("--etcdKey", Unread("etcd.clientKeyFile"), Honoured("`--etcd-key-file`")),
    ]),
    ("BGP", &[
        switch("bgp_enable --bgp", Read("enableBGP"), Honoured("[BGP](bgp.md)")),
        value("bgp_routerid --bgpRouterID", Read("bgpConfig.routerID"), Honoured("`--bgp-router-id`")),
        value("bgp_routerinterface", NoKey,
            Ignored("the router ID is the session's own address, unless bgp_routerid is set")),
        value("bgp_as --localAS", Unread("bgpConfig.as"), Honoured("`--bgp-as`")),
        value("bgp_peers --bgppeers", Read("bgpConfig.peers"), Honoured("`--bgp-peer`")),
        value("bgp_peeraddress --peerAddress", Unread("bgpPeerConfig.address"), Honoured("`--bgp-peer`")),
        value("bgp_peeras --peerAS", Unread("bgpPeerConfig.as"), Honoured("That peer's AS")),
        value("bgp_peerpass --peerPass", Unread("bgpPeerConfig.password"), Honoured("That peer's password")),
        switch("bgp_multihop --multihop", Unread("bgpPeerConfig.multiHop"), Honoured("That peer's `+multihop`")),
        value("bgp_sourceif bgp_source_if --sourceIF", Read("bgpConfig.sourceIF"), Honoured("`--bgp-interface`")),
        value("bgp_sourceip bgp_source_ip --sourceIP", Read("bgpConfig.sourceIP"), Honoured("`--bgp-source`")),
        value("bgp_hold_time --bgpHoldTimer", Unread("bgpConfig.holdTime"),
            Honoured("`--bgp-hold-time`, 30 s by default")),
        value("bgp_keepalive_interval --bgpKeepAliveInterval", Unread("bgpConfig.keepaliveInterval"),
            Ignored("vipd sends a keepalive three times in each hold time")),
        switch("bgp_attach_ip_to_interface --bgpAttachIPToInterface", Read("bgpAttachIPToInterface"),
            Ignored("vipd always puts an address that it announces on a link")),
        value("annotation --annotations",
            Read("annotations"), Honoured("vipd waits for the Node's BGP annotations, and reads them once")),
        value("mpbgp_nexthop", Unread("bgpConfig.mpbgpNexthop"),
            Honoured("`fixed` gives each peer a `+next-hop`. The others are the default")),
        value("mpbgp_ipv4", Unread("bgpConfig.mpbgpIPv4"), Honoured("The `+next-hop` of IPv6 peers")),
        value("mpbgp_ipv6", Unread("bgpConfig.mpbgpIPv6"), Honoured("The `+next-hop` of IPv4 peers")),
        value("control_plane_health_check_address --controlPlaneHealthCheckAddress",
            Read("controlPlaneHealthCheck.address"), Honoured("`--check`, with BGP or a table")),
        value("control_plane_health_check_period_seconds --controlPlaneHealthCheckPeriodSeconds",
            Unread("controlPlaneHealthCheck.periodSeconds"), Honoured("`--check-interval`")),
        value("control_plane_health_check_timeout_seconds --controlPlaneHealthCheckTimeoutSeconds",
            Unread("controlPlaneHealthCheck.timeoutSeconds"), Honoured("`--check-timeout`")),
        value("control_plane_health_check_failure_threshold --controlPlaneHealthCheckFailureThreshold",
            Unread("controlPlaneHealthCheck.failureThreshold"),
            Ignored("vipd withdraws after two checks that find the server down")),
        value("control_plane_health_check_ca_path --controlPlaneHealthCheckCAPath",
            Read("controlPlaneHealthCheck.caPath"), Honoured("`--check-ca-file`")),
        switch("zebra_enable --zebra", Unread("bgpConfig.zebra.enabled"), ZEBRA),
        value("zebra_url --zebraUrl", Unread("bgpConfig.zebra.url"), FOR_ZEBRA),
        value("zebra_version --zebraVersion", Unread("bgpConfig.zebra.version"), FOR_ZEBRA),
        value("zebra_software_name --zebraSoftwareName", Unread("bgpConfig.zebra.softwareName"), FOR_ZEBRA),
    ]),
    ("Routing table", &[
        switch("vip_routingtable --table", Read("enableRoutingTable"),
            Honoured("[A routing table](bgp.md#routing-table), with no election")),
        value("vip_routingtableid --tableID", Unread("routingTableID"), Honoured("`--route-table`")),
        value("vip_routingtabletype --tableType", Unread("routingTableType"),
            Honoured("`--route-type`, for 1, 2 and 6")),
        value("vip_routingprotocol --routingProtocol", Unread("routingProtocol"), Honoured("`--route-protocol`")),
        switch("vip_cleanroutingtable --cleanRoutingTable", Unread("cleanRoutingTable"),
            Ignored("vipd always clears its own VIPs' routes, and no others")),
    ]),
    ("Load balancing", &[
        switch("lb_enable --enableLoadBalancer", Read("enableLoadBalancer"), Honoured("`--balance`, with `cp_enable`")),
        value("lb_port --lbPort", Unread("loadBalancerPort"), Honoured("`--balance-port`")),
        value("lb_fwdmethod --lbForwardingMethod", Unread("loadBalancerForwardingMethod"),
            Ignored("vipd always relays connections, so API servers see the holder's address as their source")),
        value("backend_health_check_interval", Read("backendHealthCheckInterval"),
            Ignored("vipd checks the API server every second")),
        value("iptables_backend", Read("iptablesBackend"), Ignored("vipd talks to nftables itself")),
    ]),
    ("Services", &[
        switch("svc_enable --services", Read("enableServices"),
            Honoured("[`--services`](services.md), `--services-need-endpoints`, `--kube-vip-unready-endpoints` and `--services-on-excluded-nodes`")),
        switch("svc_election --servicesElection",
            Read("enableServicesElection"), Honoured("`--kube-vip-service-election all`, with ARP")),
        value("svc_leasename --servicesLeaseName",
            Unread("servicesLeaseName"), Honoured("`--kube-vip-services-lease`, with ARP")),
        value("svc_namespace", Read("serviceNamespace"), Honoured("`--services-namespace`")),
        switch("lb_class_only --lbClassOnly", Unread("loadBalancerClassOnly"), CLASS),
        value("lb_class_name --lbClassName", Unread("loadBalancerClassName"), CLASS),
        switch("lb_class_legacy_handling --lbClassNameLegacyHandling", Unread("loadBalancerClassLegacyHandling"), CLASS),
        value("vip_servicesinterface --serviceInterface", Read("servicesInterface"), Honoured("`--services-interface`")),
        switch("per_service_election_on_demand --perServiceElectionOnDemand",
            Unread("perServiceElectionOnDemand"), Honoured("`--kube-vip-service-election annotated`, with ARP")),
        switch("enable_service_security --onlyAllowTrafficServicePorts",
            Unread("enableServiceSecurity"), Honoured("`--services-port-filter`, which is on unless this is `false`")),
        switch("disable_service_updates --disableServiceUpdates",
            Unread("disableServiceUpdates"), Honoured("`--services-status=false`")),
        switch("enable_endpoints --enableEndpoints", Unread("enableEndpoints"), EITHER_ENDPOINTS),
        switch("enable_endpointslices --enableEndpointSlices", NoKey, EITHER_ENDPOINTS),
        value("debounce_time --debounceTime", Read("debounceTime"), Ignored("vipd acts on each change at once")),
    ]),
    ("DHCP and DDNS", &[
        value("dhcp_mode --dhcpMode", Unread("dhcpMode"), Honoured("`--dhcp-family`, with `vip_ddns`")),
        value("dhcp_backoff_attempts --dhcpBackoffAttempts",
            Read("dhcpBackoffAttempts"), Ignored("vipd never stops asking for a lease")),
        switch("vip_ddns --ddns",
            Read("ddns"), Honoured("If `address` is a name, [`--dhcp`](dhcp.md) with its first label")),
    ]),
    ("Egress", &[
        value("egress_podcidr", Read("egressPodCidr"), Honoured("[`--egress-pod-network`](egress.md)")),
        value("egress_servicecidr", Read("egressServiceCidr"), Honoured("`--egress-service-network`")),
        switch("egress_withnftables --egressWithNftables", Unread("egressWithNftables"),
            Ignored("vipd always uses nftables")),
        switch("egress_enableinternalsnat", Unread("enableInternalSNAT"),
            Ignored("vipd never translates traffic to pods or Services")),
        switch("egress_clean EGRESS_CLEAN", Unread("egressClean"),
            Ignored("vipd's rules end with it, and it always removes kube-vip's for the Services that it serves")),
        value("instance_name INSTANCE_NAME --instanceName", Read("instanceName"),
            Honoured("`--kube-vip-egress-table`")),
    ]),
    ("Others", &[
        switch("vip_wireguard --wireguard", Read("enableWireguard"),
            Honoured("[`--wireguard-secret`](wireguard.md), named `wireguard` in `cp_namespace`, and `--wireguard-only`")),
        switch("enable_upnp enableUPNP", Unread("enableUPNP"), Honoured("[`--services-upnp`](upnp.md), with ARP")),
        value("mirror_dest_interface --mirrorDestInterface", Read("mirrorDestInterface"), MIRRORING),
        value("prometheus_server --prometheusHTTPServer --promethuesHTTPServer",
            Unread("prometheusHTTPServer"), Honoured("`--metrics-address`")),
        value("health_check_port --healthCheckPort", Read("healthCheckPort"), Honoured("`--health-address`")),
        value("vip_configmap", NoKey, UNUSED),
        switch("vip_singlenode", Read("singleNode"), UNUSED),
        switch("vip_startleader", Read("startAsLeader"), UNUSED),
        switch("vip_packet --metal", NoKey, EQUINIX),
        value("vip_packetproject --metalProject", NoKey, FOR_EQUINIX),
        value("vip_packetprojectid --metalProjectID", NoKey, FOR_EQUINIX),
        value("PACKET_AUTH_TOKEN --metalKey", NoKey, FOR_EQUINIX),
        value("provider_config --provider-config", NoKey, FOR_EQUINIX),
        value("vip_addpeerstolb vip_localpeer vip_peers vip_remotepeers", NoKey, UNUSED),
        value("lb_bindtovip lb_name lb_type lb_backendport lb_backends enableServicesElection", NoKey, UNUSED),
    ]),
];

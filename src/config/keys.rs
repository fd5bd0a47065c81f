//! The one definition of every setting. Each is a flag, a `VIPD_*` variable and a key in the file.
//!
//! To add one, give it an entry here, read it where its section is built, and regenerate the reference:
//! `UPDATE_DOCS=1 cargo test --lib docs`.

#[derive(Debug, PartialEq, Eq)]
pub struct Key {
    pub name: &'static str,
    pub shape: Shape,
    /// What `--help` calls the value.
    pub placeholder: &'static str,
    pub default: Option<&'static str>,
    pub help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// True or false. The flag alone means true.
    Switch,
    One,
    /// Items separated by commas or spaces. The flag may be repeated.
    List,
    /// Paths, which may hold spaces. The flag may be repeated, and the variable takes commas.
    Files,
    /// Texts that may hold commas and spaces. The flag may be repeated, and the variable takes one.
    Texts,
}

/// The placeholder of a setting whose value is a YAML list. The file has the list itself, and a flag has it as text.
pub const YAML: &str = "YAML";

pub struct Section {
    pub title: &'static str,
    pub scope: Scope,
    pub keys: &'static [&'static Key],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// One value for the whole daemon.
    Process,
    /// Each entry of `groups:` may have a value of its own.
    Group,
}

impl Key {
    const fn new(shape: Shape, name: &'static str, placeholder: &'static str) -> Self {
        Self { name, shape, placeholder, default: None, help: "" }
    }

    const fn default(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    const fn help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    pub fn variable(&self) -> String {
        format!("VIPD_{}", self.name.to_uppercase().replace('-', "_"))
    }
}

const fn switch(name: &'static str) -> Key {
    Key::new(Shape::Switch, name, "BOOL")
}

const fn one(name: &'static str, placeholder: &'static str) -> Key {
    Key::new(Shape::One, name, placeholder)
}

const fn list(name: &'static str, placeholder: &'static str) -> Key {
    Key::new(Shape::List, name, placeholder)
}

const fn files(name: &'static str) -> Key {
    Key::new(Shape::Files, name, "FILE")
}

pub fn all() -> impl Iterator<Item = &'static Key> {
    SECTIONS.iter().flat_map(|section| section.keys.iter().copied())
}

pub fn scope(key: &Key) -> Scope {
    SECTIONS.iter().find(|section| section.keys.contains(&key)).map_or(Scope::Process, |section| section.scope)
}

/// Declares each key as a static, and lists them all in `SECTIONS`.
macro_rules! sections {
    ($($title:literal, $scope:ident { $($key:ident = $definition:expr, $help:literal;)* })*) => {
        $($(pub static $key: Key = $definition.help($help);)*)*
        pub static SECTIONS: &[Section] =
            &[$(Section { title: $title, scope: Scope::$scope, keys: &[$(&$key),*] }),*];
    };
}

sections! {
    "Addresses", Group {
        VIP = list("vip", "ADDR"),
            "The virtual IP, or a DNS name for it. Several move together, such as an IPv4 and IPv6 pair. \
             Each may have a prefix and a link, as in 203.0.113.2/29%eth1";
        DNS_FAMILY = one("dns-family", "FAMILY").default("any"),
            "Which addresses of a DNS name become VIPs: any (IPv4 if it has one), ipv4, ipv6 or dual";
        INTERFACE = one("interface", "LINK"),
            "The link for the VIPs that name none. \
             Without it, the link whose subnet contains each VIP, else that of the default route";
        NAME = one("name", "NAME"),
            "The group's name in logs, status and metrics. Without it, the lowest VIP or the host name of --dhcp";
        IGNORE_MAC = list("ignore-mac", "MAC"),
            "A host whose answers for the VIP are ignored, such as a router with proxy ARP";
    }
    "DHCP", Group {
        DHCP = one("dhcp", "HOSTNAME"),
            "Lease the VIP by DHCP under this host name, in place of --vip. The server can put the name in DNS";
        DHCP_FAMILY = one("dhcp-family", "FAMILY").default("ipv4"),
            "Which addresses to lease: ipv4, ipv6 or dual";
        DHCP_REQUEST = list("dhcp-request", "ADDR"),
            "The address to ask for if no lease is known, or a DNS name for it. The server may give another";
    }
    "Election", Group {
        PRIORITY = one("priority", "N").default("100"),
            "From 0 to 255. Among nodes that are equally ready, the highest takes a vacant VIP";
        PREEMPT_AFTER = one("preempt-after", "DURATION"),
            "Take the VIP from a holder of lower priority after being ready for this long, or never. \
             Without it the VIP stays, unless a check has a weight: then it is 0s";
        HEARTBEAT = one("heartbeat", "DURATION").default("100ms"),
            "How often the holder tells the others that it is alive, from 10ms to 1s";
        PEERS = list("peers", "IP"),
            "The only nodes that may take part. It may include this node. Without it, nodes find each other on the link";
        REQUIRE = one("require", "lease|quorum"),
            "Hold the VIP only while the store, or a majority of the peers, agrees. A node that is cut off lets go";
        WITNESS = switch("witness"),
            "This node votes for --require quorum, and never holds the VIP";
        ELECT = switch("elect"),
            "With BGP or a routing table, only the store's holder announces. Without it, every ready node does";
    }
    "Checks and hooks", Group {
        CHECK = Key::new(Shape::Texts, "check", "CHECK"),
            "What makes this node ready: tcp://HOST:PORT, an http(s):// URL, exec:COMMAND, link:NAME, process:NAME, \
             readyz, api-server, or none. Several must all pass. Options for one may come first, such as fall=3 or \
             weight=-20. On a control plane the default is readyz, the local API server's /readyz";
        CHECK_INTERVAL = one("check-interval", "DURATION").default("1s"),
            "How often each check runs";
        CHECK_TIMEOUT = one("check-timeout", "DURATION").default("2s"),
            "How long one check may take";
        CHECK_FALL = one("check-fall", "N").default("2"),
            "How many failures in a row move the VIP";
        CHECK_RISE = one("check-rise", "N"),
            "How many passes in a row make the node ready again. Without it, 1, or with BGP or a routing table 2";
        CHECK_REQUIRED = switch("check-required"),
            "Never hold the VIP while a check fails, even if no other node can take it";
        CHECK_CA_FILE = one("check-ca-file", "FILE"),
            "Certificates that an https check trusts besides the system's";
        CHECK_INSECURE = switch("check-insecure"),
            "Let an https check accept any certificate";
        ON_CHANGE = one("on-change", "COMMAND"),
            "Run on each gain and loss of the VIP, in order, with VIPD_EVENT set to gained or lost";
        ON_HOLDER = one("on-holder", "COMMAND"),
            "Run when this node becomes the holder";
        ON_STANDBY = one("on-standby", "COMMAND"),
            "Run when this node becomes a standby whose link and checks are good";
        ON_FAULT = one("on-fault", "COMMAND"),
            "Run when this node does not hold the VIP, and its link or a check has failed";
        ON_STOP = one("on-stop", "COMMAND"),
            "Run when the group stops on this node";
        NOTIFY = one("notify", "COMMAND"),
            "Run in each of those four cases, with keepalived's arguments added: INSTANCE, the group's name, \
             MASTER, BACKUP, FAULT or STOP, and the priority";
        ON_CHANGE_TIMEOUT = one("on-change-timeout", "DURATION").default("10s"),
            "How long each of those commands may take before it is killed";
        SCRIPT_USER = one("script-user", "USER[:GROUP]"),
            "The user that runs exec: checks and hooks, outside the sandbox of the systemd unit. \
             Without it, they run as the daemon does";
    }
    "Kubernetes", Group {
        CONTROL_PLANE = switch("control-plane"),
            "This node runs an API server: elect on a Lease, and follow the server's /readyz";
        KUBECONFIG = files("kubeconfig"),
            "Credentials for the API. The first that exists is used, else the pod's service account. \
             On a control plane the default is /etc/kubernetes/admin.conf";
        API_PORT = one("api-port", "PORT").default("6443"),
            "The port of the API servers";
        API_SERVER = one("api-server", "URL"),
            "An API server to use in place of the kubeconfig's";
        LEASE = one("lease", "NAMESPACE/NAME").default("kube-system/plndr-cp-lock"),
            "The Lease to elect on";
    }
    "Local proxy", Process {
        LOCAL_PROXY = one("local-proxy", "IP:PORT"),
            "Pass connections to this address on to a ready API server, the local one first. It needs no VIP";
        LOCAL_PROXY_SEED = list("local-proxy-seed", "HOST[:PORT]"),
            "Where to look for an API server when none is known or ready, such as the VIP or a DNS name";
        LOCAL_PROXY_CACHE = one("local-proxy-cache", "DIR").default("/var/lib/vipd"),
            "The directory in which the API servers are remembered across a reboot, or none";
        LOCAL_PROXY_MAX_CONNECTIONS = one("local-proxy-max-connections", "N").default("16384"),
            "How many connections may be open at once. Any more are reset";
    }
    "Balancing", Group {
        BALANCE = switch("balance"),
            "On a control plane, the holder spreads connections to the VIP over the ready API servers";
        BALANCE_PORT = one("balance-port", "PORT"),
            "The VIP's port whose connections are spread. Without it, that of the API servers";
        BALANCE_MAX_CONNECTIONS = one("balance-max-connections", "N").default("16384"),
            "How many balanced connections may be open at once. Any more are reset";
    }
    "Lease timers, for Kubernetes and etcd", Group {
        LEASE_DURATION = one("lease-duration", "DURATION").default("15s"),
            "How long the Lease stays valid without a renewal, in whole seconds";
        LEASE_RENEW_DEADLINE = one("lease-renew-deadline", "DURATION").default("9s"),
            "With --require lease, how long the holder goes on without a renewal";
        LEASE_RENEW_INTERVAL = one("lease-renew-interval", "DURATION").default("2s"),
            "How often the holder renews the Lease";
    }
    "etcd", Group {
        ETCD = list("etcd", "URL"),
            "Elect in etcd, through these members";
        ETCD_ELECTION = one("etcd-election", "PREFIX"),
            "The prefix of the election's keys. Without it, vipd/ and the lowest VIP, \
             or on a control plane kube-system-plndr-cp-lock";
        ETCD_CA_FILE = one("etcd-ca-file", "FILE"),
            "Certificates that verify the members";
        ETCD_CERT_FILE = one("etcd-cert-file", "FILE"),
            "The client certificate";
        ETCD_KEY_FILE = one("etcd-key-file", "FILE"),
            "The client certificate's key";
        ETCD_USER = one("etcd-user", "NAME"),
            "The user to log in as";
        ETCD_PASSWORD_FILE = one("etcd-password-file", "FILE"),
            "A file that holds that user's password";
    }
    "BGP", Group {
        BGP_AS = one("bgp-as", "N"),
            "This node's AS number";
        BGP_PEER = list("bgp-peer", "ADDR:AS"),
            "Announce the VIPs to this router, and not on the link: 192.0.2.1:65001, [2001:db8::1]:65001 or \
             unnumbered:eth0:65001. Options for one router may follow, such as +multihop or +port=1179";
        BGP_ROUTER_ID = one("bgp-router-id", "IPV4"),
            "This node's BGP identifier. Without it, the session's own address";
        BGP_SOURCE = list("bgp-source", "ADDR"),
            "The address to dial from, one for each family";
        BGP_INTERFACE = one("bgp-interface", "LINK"),
            "Bind the sessions to this link or VRF";
        BGP_NEXT_HOP = list("bgp-next-hop", "ADDR"),
            "The routes' next hop, one for each family. Without it, this node's address on the session's link";
        BGP_MULTIHOP = switch("bgp-multihop"),
            "The routers are more than one hop away";
        BGP_PASSWORD_FILE = one("bgp-password-file", "FILE"),
            "A file that holds the TCP MD5 password";
        BGP_HOLD_TIME = one("bgp-hold-time", "DURATION").default("9s"),
            "How long a silent session lasts, unless the router asks for less";
        BGP_GRACEFUL_RESTART = one("bgp-graceful-restart", "DURATION"),
            "Ask routers to keep the routes for this long when vipd crashes or is replaced";
        BGP_COMMUNITY = list("bgp-community", "COMMUNITY"),
            "Communities for the routes: 65000:100, a large one such as 4200000000:1:2, or no-export";
        BGP_LOCAL_PREFERENCE = one("bgp-local-preference", "N"),
            "The routes' local preference, for routers in this node's AS. Without it, 100";
        BGP_MED = one("bgp-med", "N"),
            "The routes' multi-exit discriminator";
        BGP_PREPEND = one("bgp-prepend", "N"),
            "Repeat this node's AS this many more times in the path, up to 32";
        BFD = switch("bfd"),
            "Run BFD with each router, so that it notices a dead node in a fraction of a second";
        BFD_INTERVAL = one("bfd-interval", "DURATION").default("100ms"),
            "How often BFD packets go each way, unless the router asks for longer";
        BFD_MULTIPLIER = one("bfd-multiplier", "N").default("3"),
            "How many BFD packets the router may miss";
    }
    "Routing table", Group {
        ROUTE_TABLE = one("route-table", "N"),
            "Announce the VIPs as routes in this kernel table, for BIRD or FRR on the node to export";
        ROUTE_PROTOCOL = one("route-protocol", "N").default("248"),
            "The protocol number that marks those routes";
        ROUTE_TYPE = one("route-type", "unicast|local|blackhole").default("unicast"),
            "The type of those routes";
    }
    "OpenStack", Group {
        OPENSTACK = switch("openstack"),
            "Reserve each VIP as a port and keep its allowed-address-pair on this node's port";
        OPENSTACK_CREDENTIALS = one("openstack-credentials", "FILE"),
            "A clouds.yaml or a cloud.conf. Without it, the OS_* variables or such a file in its usual place";
        OPENSTACK_CLOUD = one("openstack-cloud", "NAME"),
            "The entry of clouds.yaml. Without it, OS_CLOUD or the only one";
        OPENSTACK_CA_FILE = one("openstack-ca-file", "FILE"),
            "Certificates that verify the cloud besides the system's, in place of those that the credentials name";
        OPENSTACK_FLOATING_IP = one("openstack-floating-ip", "ADDR|NETWORK"),
            "Attach this floating IP to the VIP, or allocate one from this external network";
        OPENSTACK_SECURITY_GROUP = one("openstack-security-group", "NAME|ID"),
            "Let the members of this security group reach each other's peer port";
        OPENSTACK_INTERVAL = one("openstack-interval", "DURATION").default("30s"),
            "How often the daemon checks the cloud and repairs what is missing";
    }
    "Beside kube-vip", Group {
        OLDER_LEASE = one("older-lease", "NAMESPACE/NAME"),
            "Where kube-vip before v1.1.0 keeps the Lease, if that is elsewhere. Whichever is live is used";
        OLDER_ETCD_ELECTION = one("older-etcd-election", "PREFIX"),
            "The name of the etcd election in kube-vip before v1.1.0, if that differs";
        LABEL_NODE = switch("label-node"),
            "Label the holder's Node with kube-vip.io/has-ip";
        KUBE_VIP_METRICS = switch("kube-vip-metrics"),
            "Serve the metrics under kube-vip's names too";
        KUBE_VIP_LEFTOVERS = switch("kube-vip-leftovers"),
            "With BGP or a routing table, remove the copies of vipd's addresses that kube-vip may have left on the node. \
             With WireGuard, replace its links";
        GLOBAL_SCOPE = switch("global-scope"),
            "With BGP or a routing table, give IPv4 addresses global scope on every link. \
             One may then become the source of the node's own traffic";
    }
    "Services", Process {
        SERVICES = switch("services"),
            "Serve the Services of type LoadBalancer, with their addresses spread over the nodes. It needs no VIP";
        POOL = list("pool", "CIDR|FIRST-LAST"),
            "Addresses to give to Services. NAMESPACE= in front keeps them for that namespace. \
             With no pools at all, vipd serves the addresses that Services ask for or that another controller assigns";
        POOLS = one("pools", YAML),
            "Named pools, each with the Services that it is for and the way it is announced, as a YAML list";
        CONFIG_MAP = one("config-map", "NAMESPACE/NAME"),
            "A ConfigMap with more pools, in vipd's form or kube-vip-cloud-provider's. Edits apply at once";
        SERVICES_CLASS = list("services-class", "CLASS").default("none,vipd"),
            "The values of loadBalancerClass to serve. none stands for a Service that has no class";
        SERVICES_NAMESPACE = one("services-namespace", "NAMESPACE"),
            "Serve the Services of this namespace only";
        SERVICES_INTERFACE = one("services-interface", "LINK"),
            "The link for the Services' addresses, or auto to choose by subnet and fall back on --interface. \
             Without it, as --interface";
        SERVICES_PREFIX_LENGTH = list("services-prefix-length", "BITS"),
            "The prefix length of the addresses' subnet, for a link that lacks it. Up to 32 is for IPv4, and more for IPv6";
        SERVICES_RESERVED = list("services-reserved", "ADDR"),
            "An address that something else manages, such as the control-plane VIP on a node without --vip. \
             It is never given out or announced";
        SERVICES_NEED_ENDPOINTS = switch("services-need-endpoints"),
            "Announce a Service only while it has a serving endpoint, even with externalTrafficPolicy Cluster";
        SERVICES_ON_EXCLUDED_NODES = switch("services-on-excluded-nodes"),
            "Hold addresses even if the Node has the label exclude-from-external-load-balancers. \
             kubeadm puts it on control planes, so with --control-plane the default is true";
        FOLLOW_CORDON = switch("follow-cordon"),
            "While this Node is cordoned, leave the Services' addresses to other nodes that may have them";
        SERVICES_REBALANCE_AFTER = one("services-rebalance-after", "DURATION"),
            "Spread the addresses evenly again once no node has joined or returned for this long. \
             A move ends an address's connections, so without it they stay until `vipd move --rebalance`";
        SERVICES_PORT_FILTER = switch("services-port-filter").default("true"),
            "Drop traffic to a Service's address on any port but the Service's";
        SERVICES_VLANS = switch("services-vlans"),
            "Create the VLAN link that a Service names in the annotation vipd/vlan. A pool's vlan needs no flag";
        SERVICES_EGRESS = switch("services-egress"),
            "Let a Service with the annotation vipd/egress be the source address of its pods' outgoing connections";
        EGRESS_POD_NETWORK = list("egress-pod-network", "CIDR"),
            "The pods' networks, to which egress does not apply. Without it, they are learnt from the cluster";
        EGRESS_SERVICE_NETWORK = list("egress-service-network", "CIDR"),
            "The same for the cluster IPs";
        SERVICES_UPNP = switch("services-upnp"),
            "Have the gateway forward the ports of each Service with the annotation vipd/upnp, by UPnP";
        SERVICES_STATUS = switch("services-status").default("true"),
            "Write each Service's addresses to its status";
        SERVICES_LEASE = one("services-lease", "NAMESPACE/NAME").default("kube-system/vipd-services"),
            "With BGP or a routing table, the Lease that elects the node that writes to Services. \
             Allocations are recorded in NAME-pools, and subnets in NAME-subnets";
        SERVICES_REALM = one("services-realm", "NAME"),
            "Nodes on a link share addresses if they have the same realm. \
             Without it, it follows from the cluster, the classes and the namespace";
    }
    "Services beside kube-vip", Process {
        KUBE_VIP_SERVICES_LEASE = list("kube-vip-services-lease", "NAMESPACE/NAME"),
            "kube-vip's one Lease for all Services. vipd serves them only while it holds this";
        KUBE_VIP_SERVICE_ELECTION = one("kube-vip-service-election", "all|annotated"),
            "Which Services have a Lease of their own in kube-vip. vipd holds those while a kube-vip contends for them";
        KUBE_VIP_EGRESS_TABLE = one("kube-vip-egress-table", "NAME"),
            "Remove the egress rules that kube-vip left for vipd's Services in the nftables tables NAME_v4 and NAME_v6";
        KUBE_VIP_FREE_SHARING = switch("kube-vip-free-sharing"),
            "With no pools, let Services of different namespaces share an address without a sharing key";
        KUBE_VIP_HOST_ANNOTATION = switch("kube-vip-host-annotation"),
            "Name each Service's node in its annotation kube-vip.io/vipHost";
        KUBE_VIP_SERVICE_LABELS = switch("kube-vip-service-labels"),
            "Label this Node with service-provided.kube-vip.io/NAME.NAMESPACE for each Service that it announces";
        KUBE_VIP_UNREADY_ENDPOINTS = switch("kube-vip-unready-endpoints"),
            "With --services-need-endpoints, an endpoint that is not ready is enough for externalTrafficPolicy Cluster";
    }
    "WireGuard", Process {
        WIREGUARD_CONFIG = files("wireguard-config"),
            "A tunnel in wg-quick's form. It is up on the node that holds its first Address";
        WIREGUARD_SECRET = one("wireguard-secret", "NAMESPACE/NAME"),
            "A Secret with more tunnels, in wg-quick's form or kube-vip's. Edits apply within seconds";
        WIREGUARD_ONLY = switch("wireguard-only"),
            "Serve a Service only if its address has a tunnel";
    }
    "Daemon", Process {
        CONFIG = one("config", "FILE"),
            "A YAML file of settings, read again on SIGHUP";
        NODE_NAME = one("node-name", "NAME"),
            "This node's name in the Lease and in status. Without it, the host name in lower case";
        PEER_PORT = one("peer-port", "PORT").default("7446"),
            "The UDP port on which nodes talk, the same on all of them";
        KEY_FILE = files("key-file"),
            "A shared key of 32 bytes or more that authenticates peers. \
             Give two during a rotation: the first signs, and both are accepted";
        KEY_ROTATION_DELAY = one("key-rotation-delay", "DURATION"),
            "Follow changes to the key files, as of a mounted Secret. A new key is accepted at once and signs after \
             this long, and the old one is accepted for as long again. Without it, a change needs a reload";
        ANNOUNCE_RATE = one("announce-rate", "N"),
            "The most ARP and NDP frames a second when many addresses move, from 10, for switches that inspect ARP. \
             Without it, there is no limit";
        WAKE_CLIENTS = switch("wake-clients").default("true"),
            "After a move, tell the old holder's TCP clients at once that their connections are gone";
        STATE_DIR = one("state-dir", "DIR").default("/var/lib/vipd"),
            "The directory in which `vipd drain` and DHCP leases are saved, so that they outlast a restart and a reboot";
        METRICS_ADDRESS = one("metrics-address", "[IP]:PORT"),
            "Serve /metrics and /healthz here";
        HEALTH_ADDRESS = one("health-address", "[IP]:PORT"),
            "Serve /healthz alone here";
        LOG_FORMAT = one("log-format", "text|json").default("text"),
            "The form of the lines on standard error";
        LOG_LEVEL = one("log-level", "LEVEL").default("info"),
            "One of error, warn, info, debug and trace";
    }
}

//! Translates the settings that the table honours into native ones, and warns of or refuses the others.

use std::net::IpAddr;

use super::Invocation;
use super::input::{Input, Setting};
use super::table::{self, Treatment};
use crate::config::error::ConfigError;
use crate::config::keys::*;
use crate::config::layer::{Entry, Layer, Origin};
use crate::config::store::ADMIN_CONF;
use crate::config::{Name, PrefixLengths, parse};

#[derive(Debug)]
pub struct Translation {
    pub layer: Layer,
    /// One for each setting that is ignored.
    pub warnings: Vec<String>,
    /// The layer lacks the BGP sessions, which are in the Node's annotations.
    pub awaits_annotations: bool,
}

pub fn translate(invocation: &Invocation) -> Result<Translation, ConfigError> {
    let input = Input::read(invocation)?;
    refuse(&input)?;
    let mut translator = Translator {
        input: &input,
        invocation,
        layer: Layer::default(),
        warnings: Vec::new(),
        awaits_annotations: false,
    };
    let elects = translator.mode()?;
    let (control_plane, services) = (input.is_on("cp_enable")?, input.is_on("svc_enable")?);
    if control_plane {
        translator.addresses()?;
    }
    // With WireGuard it names a link that kube-vip creates and does not use.
    if !input.is_on("vip_wireguard")? {
        translator.copy(&INTERFACE, "vip_interface");
    }
    translator.api()?;
    if control_plane && elects {
        translator.election()?;
    } else if services {
        translator.timers()?;
    }
    if services {
        translator.services()?;
        translator.warn_of_routed_elections()?;
    }
    translator.balancing()?;
    translator.daemon()?;
    refuse_logins(&translator.layer)?;

    let ignored = input.unread().map(|Setting { row, spelling, .. }| match row.treatment {
        Treatment::Ignored(why) => format!("{spelling} is ignored: {why}."),
        Treatment::Honoured(_) | Treatment::Refused(..) => {
            format!("{spelling} is ignored: it does nothing in this mode.")
        }
    });
    let Translator { layer, warnings, awaits_annotations, .. } = translator;
    let warnings = input.warnings.iter().cloned().chain(warnings).chain(ignored).collect();
    Ok(Translation { layer, warnings, awaits_annotations })
}

/// Names every unsupported feature at once, so that one restart is enough to learn them all.
fn refuse(input: &Input) -> Result<(), ConfigError> {
    let (mut refused, mut alternatives) = (Vec::new(), Vec::new());
    for row in table::rows() {
        if let Treatment::Refused(feature, only_with, instead) = row.treatment
            && only_with.map_or(Ok(true), |switch| input.is_on(switch))?
            && let Some(setting) = row.names().find_map(|name| input.get(name))
            && setting.is_on()?
        {
            refused.push((feature, setting));
            alternatives.push(format!("To do without {feature}: {instead}."));
        }
    }
    if refused.is_empty() {
        Ok(())
    } else {
        Err(alternatives.into_iter().fold(unsupported(&refused), ConfigError::note))
    }
}

/// `vipd translate` prints what it is given, so a login in a URL is refused before the layer is validated.
fn refuse_logins(layer: &Layer) -> Result<(), ConfigError> {
    let has_login = |url: &String| url.split('/').take(3).any(|part| part.contains('@'));
    let mut urls = [&API_SERVER, &CHECK, &ETCD].into_iter().filter_map(|key| layer.get(key));
    urls.find(|entry| entry.items.iter().any(has_login)).map_or(Ok(()), |entry| {
        Err(ConfigError::new(format!("{entry} has a login in its URL"))
            .note("A URL shows in logs and in status, so it cannot hold a user or a password."))
    })
}

fn unsupported(refused: &[(&str, &Setting)]) -> ConfigError {
    let features: Vec<&str> = refused.iter().map(|(feature, _)| *feature).collect();
    let error = ConfigError::new(format!("vipd does not support {}", features.join(", nor ")));
    let causes = refused.iter().map(|(feature, setting)| format!("{} asks for {feature}.", setting.spelling));
    causes.fold(error, ConfigError::note).note("Remove that if it is not needed, or keep kube-vip for it.")
}

pub(super) struct Translator<'a> {
    pub input: &'a Input,
    pub invocation: &'a Invocation,
    pub layer: Layer,
    pub warnings: Vec<String>,
    pub awaits_annotations: bool,
}

impl<'a> Translator<'a> {
    /// An error in the value will name kube-vip's setting `from`, if the user gave it.
    pub(super) fn set<T: AsRef<str>>(&mut self, key: &'static Key, from: &str, items: impl IntoIterator<Item = T>) {
        let origin = Origin::KubeVip(self.input.get(from).map_or(from, |setting| &setting.spelling).to_owned());
        let items: Vec<T> = items.into_iter().collect();
        let entry = Entry::new(key, items.iter().map(T::as_ref), origin);
        if !entry.items.is_empty() {
            self.layer.entries.push(entry);
        }
    }

    pub(super) fn copy(&mut self, key: &'static Key, from: &str) {
        self.set(key, from, self.input.text(from));
    }

    /// Turns a native switch on if kube-vip's switch `from` is on.
    pub(super) fn copy_switch(&mut self, key: &'static Key, from: &str) -> Result<(), ConfigError> {
        self.set(key, from, self.input.is_on(from)?.then_some("true"));
        Ok(())
    }

    /// Returns the namespace in which older kube-vips keep their Leases, and then the one that newer ones use.
    pub(super) fn lease_namespaces(&self) -> (&'a str, &'a str) {
        let older = self.input.text("cp_namespace").unwrap_or("kube-system");
        (older, self.invocation.namespace.as_deref().unwrap_or(older))
    }

    /// Translates how the VIP is announced. Returns whether the nodes elect one among them.
    fn mode(&mut self) -> Result<bool, ConfigError> {
        let input = self.input;
        let control_plane = input.is_on("cp_enable")?;
        if !control_plane && !input.is_on("svc_enable")? {
            return Err(ConfigError::new("there is nothing to do, as neither cp_enable nor svc_enable is true")
                .note("Set cp_enable=true for a control-plane VIP, or svc_enable=true for Services.")
                .note("For any other VIP, use `vipd run`."));
        }
        self.copy_switch(&CONTROL_PLANE, "cp_enable")?;
        let modes = ["vip_arp", "bgp_enable", "vip_routingtable", "vip_wireguard"].map(|name| input.is_on(name));
        match modes.into_iter().collect::<Result<Vec<_>, _>>()?[..] {
            [true, false, false, false] => input.is_on("vip_leaderelection").map(|_| true),
            [false, false, false, true] => {
                self.set(&WIREGUARD_SECRET, "cp_namespace", [format!("{}/wireguard", self.lease_namespaces().0)]);
                self.copy_switch(&WIREGUARD_ONLY, "vip_wireguard")?;
                self.copy_switch(&KUBE_VIP_LEFTOVERS, "vip_wireguard")?;
                input.is_on("vip_leaderelection").map(|_| true)
            }
            [false, true, false, false] => {
                let elects = control_plane && input.is_on("vip_leaderelection")?;
                if elects {
                    self.set(&ELECT, "vip_leaderelection", ["true"]);
                }
                self.bgp().map(|()| elects)
            }
            [false, false, true, false] => self.table().map(|()| false),
            [false, false, false, false] => Err(ConfigError::new("no way of announcing the VIP is chosen")
                .note("Set vip_arp=true, bgp_enable=true, vip_routingtable=true or vip_wireguard=true.")),
            _ => Err(ConfigError::new("several ways of announcing the VIP are chosen").note(
                "Versions of kube-vip differ on which wins. \
                 Keep one of vip_arp, bgp_enable, vip_routingtable and vip_wireguard.",
            )),
        }
    }

    /// With these settings, kube-vip has one node announce each routed Service.
    fn warn_of_routed_elections(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        let names: &[&str] = match (input.is_on("bgp_enable")?, input.is_on("vip_routingtable")?) {
            (true, _) => &["svc_election"],
            (_, true) => &["svc_election", "vip_leaderelection"],
            _ => &[],
        };
        for setting in names.iter().filter_map(|name| input.get(name)) {
            if setting.is_on()? {
                let why = "with BGP or a routing table, every node that can serve a Service announces it";
                self.warnings.push(format!("{} is ignored: {why}.", setting.spelling));
            }
        }
        Ok(())
    }

    fn addresses(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        let names: Vec<&str> =
            ["address", "vip_address"].into_iter().filter(|name| input.text(name).is_some()).collect();
        let Some((name, setting)) = names.first().and_then(|name| Some((name, input.get(name)?))) else {
            return Err(ConfigError::new("no VIP is given").note("Set the variable `address`, or the flag --address."));
        };
        let typed =
            || setting.text.split(',').map(|item| item.split('/').next().unwrap_or(item).trim().parse::<IpAddr>());
        if typed().flatten().any(|address| address.is_unspecified()) {
            return Err(setting.invalid(
                "It asks for DHCP only on a Service, in kube-vip too. Give a DNS name here, and set vip_ddns=true.",
            ));
        }
        let has_name = typed().any(|address| address.is_err());
        let PrefixLengths { ipv4, ipv6 } = self.prefix_lengths()?;
        // kube-vip's generator writes `dhcp_mode` into every manifest, so it draws no warning if it is not needed.
        let mode = ["dhcp_mode", "dns_mode"].into_iter().find(|mode| input.text(mode).is_some());
        if input.is_on("vip_ddns")? && has_name {
            return self.ddns(name, setting, mode);
        }
        let with_prefixes = |item: &str| {
            let lengths = match item.parse::<IpAddr>() {
                Ok(address) => vec![if address.is_ipv4() { ipv4 } else { ipv6 }],
                Err(_) if Name::is_one(item) => vec![ipv4, ipv6],
                Err(_) => Vec::new(),
            };
            let prefixed = Vec::from_iter(lengths.into_iter().flatten().map(|len| format!("{item}/{len}")));
            if prefixed.is_empty() { vec![item.to_owned()] } else { prefixed }
        };
        self.set(&VIP, name, setting.text.split(',').map(str::trim).flat_map(with_prefixes));
        let family = input.text("dns_mode").map(str::to_ascii_lowercase);
        let family = family.filter(|family| has_name && ["ipv4", "ipv6", "dual"].contains(&family.as_str()));
        self.set(&DNS_FAMILY, "dns_mode", family);
        Ok(())
    }

    /// kube-vip leases an address under the name's first label. `mode` is the setting that chooses the families.
    fn ddns(&mut self, from: &str, address: &Setting, mode: Option<&str>) -> Result<(), ConfigError> {
        let name = address.text.trim();
        if !Name::is_one(name) {
            return Err(address.invalid("With vip_ddns, give one DNS name and nothing else."));
        }
        self.set(&DHCP, from, name.split('.').next());
        self.set(&DHCP_REQUEST, from, [name]);
        if let Some(mode) = mode {
            let family = self.input.text(mode).map(str::to_ascii_lowercase);
            self.set(&DHCP_FAMILY, mode, family.filter(|family| family != "first"));
        }
        Ok(())
    }

    /// `auto` asks for the prefix that the link has already, which brings no subnet.
    pub(super) fn prefix_lengths(&mut self) -> Result<PrefixLengths, ConfigError> {
        let input = self.input;
        let names: &[&str] = if input.is_on("vip_arp")? { &["vip_subnet", "vip_cidr"] } else { &[] };
        let Some(setting) = names.iter().find_map(|name| input.get(name)) else { return Ok(PrefixLengths::default()) };
        let items = setting.text.split(',').map(|item| item.trim().trim_start_matches('/'));
        let lengths = items.filter(|item| !["auto", ""].contains(item)).map(parse::number(0..=128));
        let lengths = lengths.collect::<Result<Vec<u8>, _>>().unwrap_or_else(|_| {
            let warning = format!("{} is ignored: it is not a prefix length, such as 24 or 24,64.", setting.spelling);
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
            Vec::new()
        });
        Ok(PrefixLengths::new(&lengths))
    }

    fn api(&mut self) -> Result<(), ConfigError> {
        let chosen = self.input.text("k8s_config_file").filter(|path| *path != ADMIN_CONF).map(str::to_owned);
        let in_home =
            self.invocation.variable("HOME").map(|home| format!("{}/.kube/config", home.trim_end_matches('/')));
        if chosen.is_some() || in_home.is_some() || !self.input.is_on("cp_enable")? {
            self.set(&KUBECONFIG, "k8s_config_file", [chosen, Some(ADMIN_CONF.into()), in_home].into_iter().flatten());
        }
        // kube-vip looks for the local server on the usual port alone, which is vipd's default.
        if !self.input.is_on("cp_detect")? {
            self.copy(&API_PORT, "port");
        }
        self.copy(&API_SERVER, "kubernetes_addr");
        Ok(())
    }

    /// kube-vip v1.1.0 moved the Lease and renamed the etcd election, and nothing shows which side the other nodes are
    /// on.
    fn election(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        let typed = input.text("vip_leasename").unwrap_or("plndr-cp-lock");
        let (older_namespace, own_namespace) = self.lease_namespaces();
        let (namespace, name) = typed.split_once('/').unwrap_or((own_namespace, typed));
        let older_can_run = name == typed;

        match input.get("--leaderElectionType") {
            Some(store) if store.text == "etcd" => {
                self.set(&ETCD_ELECTION, "vip_leasename", [format!("{namespace}-{name}")]);
                self.set(&OLDER_ETCD_ELECTION, "vip_leasename", older_can_run.then_some(name));
                self.etcd()
            }
            Some(store) if !["", "kubernetes"].contains(&store.text.as_str()) => {
                Err(store.invalid("Choose kubernetes or etcd."))
            }
            _ => {
                self.set(&LEASE, "vip_leasename", [format!("{namespace}/{name}")]);
                let has_moved = older_can_run && older_namespace != namespace;
                self.set(&OLDER_LEASE, "cp_namespace", has_moved.then(|| format!("{older_namespace}/{name}")));
                self.copy_switch(&LABEL_NODE, "enable_node_labeling")?;
                self.timers()
            }
        }
    }

    /// Timers that are left out take today's defaults, or those before v1.1.0 if only they fit the rest.
    fn timers(&mut self) -> Result<(), ConfigError> {
        let names = ["vip_leaseduration", "vip_renewdeadline", "vip_retryperiod"];
        let [duration, deadline, retry] = names.map(|name| self.input.get(name).map(seconds).transpose());
        let typed = [duration?, deadline?, retry?];
        let [newer, older] =
            [[15, 10, 2], [5, 3, 1]].map(|defaults| [0, 1, 2].map(|index| typed[index].unwrap_or(defaults[index])));
        let fits = |[duration, deadline, retry]: &[u64; 3]| duration > deadline && deadline * 5 > retry * 6;
        let Some(timers) = [newer, older].into_iter().find(fits) else {
            let [duration, deadline, retry] = newer;
            return Err(ConfigError::new(format!(
                "the Lease's timers do not fit: \
                 vip_leaseduration={duration}, vip_renewdeadline={deadline}, vip_retryperiod={retry}"
            ))
            .note("The duration must exceed the renew deadline, and that must exceed 1.2 retry periods.")
            .note("For example: vip_leaseduration=5 vip_renewdeadline=3 vip_retryperiod=1"));
        };
        let keys = [&LEASE_DURATION, &LEASE_RENEW_DEADLINE, &LEASE_RENEW_INTERVAL];
        for ((key, name), seconds) in keys.into_iter().zip(names).zip(timers) {
            self.set(key, name, [format!("{seconds}s")]);
        }
        Ok(())
    }

    fn etcd(&mut self) -> Result<(), ConfigError> {
        let endpoints = self.input.text("--etcdEndpoints").ok_or_else(|| {
            ConfigError::new("the election is in etcd, but no member is named").note("Add --etcdEndpoints=HOST:2379")
        })?;
        // kube-vip uses TLS unless an endpoint says http.
        let urls = endpoints.split(',').map(str::trim).filter(|endpoint| !endpoint.is_empty());
        self.set(&ETCD, "--etcdEndpoints", urls.map(|url| parse::with_scheme(url, "https")));
        if !endpoints.starts_with("http://") {
            self.copy(&ETCD_CA_FILE, "--etcdCACert");
            self.copy(&ETCD_CERT_FILE, "--etcdCert");
            self.copy(&ETCD_KEY_FILE, "--etcdKey");
        }
        // kube-vip sets only the TTL, and etcd's client renews three times in each.
        let ttl = self.input.get("vip_leaseduration").map_or(Ok(15), seconds)?;
        self.set(&LEASE_DURATION, "vip_leaseduration", [format!("{ttl}s")]);
        self.set(&LEASE_RENEW_DEADLINE, "vip_leaseduration", [format!("{}ms", ttl * 2000 / 3)]);
        self.set(&LEASE_RENEW_INTERVAL, "vip_leaseduration", [format!("{}ms", (ttl * 1000 / 3).min(2000))]);
        Ok(())
    }

    /// The balancer's port is 6443 unless it is given, whatever port the servers have.
    fn balancing(&mut self) -> Result<(), ConfigError> {
        if self.input.is_on("cp_enable")? && self.input.is_on("lb_enable")? {
            self.set(&BALANCE, "lb_enable", ["true"]);
            self.set(&BALANCE_PORT, "lb_port", [self.input.text("lb_port").unwrap_or("6443")]);
        }
        Ok(())
    }

    fn daemon(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        self.set(&NODE_NAME, "vip_nodename", input.text("vip_nodename").map(str::to_lowercase));
        // An empty flag turns the metrics off. An empty variable is unset.
        let metrics = input.get("prometheus_server").map_or(":2112", |setting| &setting.text);
        self.set(&METRICS_ADDRESS, "prometheus_server", [metrics]);
        let of_group = !metrics.is_empty() && input.is_on("cp_enable")?;
        self.set(&KUBE_VIP_METRICS, "prometheus_server", of_group.then_some("true"));
        self.set(&HEALTH_ADDRESS, "health_check_port", input.text("health_check_port").filter(|port| *port != "0"));
        // The scale was 0 to 6 upwards through v0.8.9, and -4 to 8 downwards since. Only the old one has 5 and 6.
        let level = input.get("vip_loglevel").map(Setting::integer).transpose()?.map(|level| match level {
            ..0 | 5 | 6 => "debug",
            0 => "info",
            1..=4 | 7 => "warn",
            8.. => "error",
        });
        self.set(&LOG_LEVEL, "vip_loglevel", level);
        Ok(())
    }
}

pub(super) fn seconds(setting: &Setting) -> Result<u64, ConfigError> {
    match setting.text.parse() {
        Ok(seconds @ 1..=86_400) => Ok(seconds),
        _ => Err(setting.invalid("Write a whole number of seconds from 1 to 86400, with no unit.")),
    }
}

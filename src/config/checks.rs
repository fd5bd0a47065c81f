//! A group's health checks.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;

use super::keys::*;
use super::options::Options;
use super::values::Values;
use super::{Command, ConfigError, KubeAccess, Name, command, parse, store};
use crate::election::Thresholds;

/// What may stand in front of a check's target.
pub(super) const OPTIONS: &[&str] =
    &["name", "interval", "timeout", "rise", "fall", "weight", "user", "start-failed", "reverse"];
const MAX_CHECKS: usize = 32;
/// Asking the kernel costs little, and a lost link should move the VIP at once.
const LINK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: Option<String>,
    pub target: CheckTarget,
    pub interval: Duration,
    pub timeout: Duration,
    pub thresholds: Thresholds,
    /// Above zero, it is added to the priority while the check is up. Below zero, it is added while the check is not.
    /// With zero, the check decides whether the node is ready.
    pub weight: i16,
    /// The check passes when its target fails.
    pub is_reversed: bool,
}

impl Check {
    /// How it reaches the API server, if it checks one.
    pub fn kube_access(&self) -> Option<&KubeAccess> {
        match &self.target {
            CheckTarget::Readyz(access) | CheckTarget::ApiServer(access) => Some(access),
            _ => None,
        }
    }

    pub fn command(&self) -> Option<&Command> {
        if let CheckTarget::Exec(command) = &self.target { Some(command) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckTarget {
    /// The local API server's `/readyz`, asked with the kubeconfig's credential.
    Readyz(KubeAccess),
    /// The same for the server that `--api-server` names.
    ApiServer(KubeAccess),
    Tcp {
        host: String,
        port: u16,
    },
    /// `ca_file` is trusted besides the system's roots.
    Http {
        url: Uri,
        ca_file: Option<PathBuf>,
        insecure: bool,
    },
    Exec(Command),
    /// The link with this name is up and has carrier.
    Link(String),
    /// A process has this name.
    Process(String),
}

/// One item of `--check`. What it leaves open comes from the group's settings.
struct Written {
    name: Option<String>,
    target: CheckTarget,
    interval: Option<Duration>,
    timeout: Option<Duration>,
    rise: Option<u16>,
    fall: Option<u16>,
    weight: i16,
    starts_failed: bool,
    is_reversed: bool,
}

pub fn build(values: &Values, vips: &[IpAddr], names: &[Name]) -> Result<Vec<Check>, ConfigError> {
    let mut items = values.list(&CHECK, |text| written(text, values))?;
    if items.is_empty() && values.switch(&CONTROL_PLANE)? {
        items.push(Some(Written::of(CheckTarget::Readyz(store::kube_access(values)?))));
    }
    if items.len() > MAX_CHECKS {
        return Err(ConfigError::new(format!("{} has {} checks", values.spelling(&CHECK), items.len()))
            .note(format!("The most is {MAX_CHECKS}. Put some of them in one script.")));
    }
    if items.len() > 1 && items.iter().any(Option::is_none) {
        return Err(ConfigError::new(format!("{} lists none beside a check", values.spelling(&CHECK)))
            .note("Remove either none or the others."));
    }
    items.into_iter().flatten().map(|written| written.complete(values, vips, names)).collect()
}

/// The `exec:` checks' commands alone. This opens no file and looks up no name.
pub fn commands(values: &Values) -> Result<Vec<Command>, ConfigError> {
    let targets = values.list(&CHECK, |text| written(text, values))?.into_iter().flatten().map(|it| it.target);
    let commands = targets.filter_map(|it| if let CheckTarget::Exec(command) = it { Some(command) } else { None });
    commands.map(|command| command::with_default_user(command, values)).collect()
}

fn period(text: &str) -> Result<Duration, String> {
    parse::duration(Duration::from_millis(10)..=parse::DAY)(text)
}

fn count(text: &str) -> Result<u16, String> {
    parse::number(1..=1000)(text)
}

/// `None` for `none`.
fn written(text: &str, values: &Values) -> Result<Option<Written>, String> {
    let (options, target) = Options::split(text, OPTIONS)?;
    let Some(mut target) = self::target(target, values)? else { return Ok(None) };
    match (&mut target, options.get("user", command::user)?) {
        (CheckTarget::Exec(command), user) => command.user = user,
        (_, Some(_)) => return Err("Only an exec: check runs as a user. Remove the user.".into()),
        (_, None) => {}
    }
    Ok(Some(Written {
        name: options.get("name", parse::word(63))?,
        target,
        interval: options.get("interval", period)?,
        timeout: options.get("timeout", period)?,
        rise: options.get("rise", count)?,
        fall: options.get("fall", count)?,
        weight: options.get("weight", parse::number(-254..=254))?.unwrap_or(0),
        starts_failed: options.get("start-failed", parse::boolean)?.unwrap_or(false),
        is_reversed: options.get("reverse", parse::boolean)?.unwrap_or(false),
    }))
}

impl Written {
    fn of(target: CheckTarget) -> Self {
        let (name, interval, timeout, rise, fall) = Default::default();
        Self { name, target, interval, timeout, rise, fall, weight: 0, starts_failed: false, is_reversed: false }
    }

    fn complete(self, values: &Values, vips: &[IpAddr], names: &[Name]) -> Result<Check, ConfigError> {
        let is_routed = [&BGP_PEER, &ROUTE_TABLE].into_iter().any(|key| values.is_set(key));
        if is_routed && self.weight != 0 {
            return Err(ConfigError::new(format!(
                "{} has a weight, which changes a priority",
                values.spelling(&CHECK)
            ))
            .note("With BGP or a routing table, nodes have no priority. Remove the weight."));
        }
        let is_patient = self.is_patient(values)?;
        let is_link = matches!(self.target, CheckTarget::Link(_));
        // Each change of a route reaches every router, so a routed node waits for a second pass.
        let usual_rise = if is_routed && !is_patient { "2" } else { "1" };
        let thresholds = Thresholds {
            rise: self.rise.map_or_else(|| values.get_or(&CHECK_RISE, Some(usual_rise), count), Ok)?,
            fall: self.fall.or(is_link.then_some(1)).map_or_else(|| values.get(&CHECK_FALL, count), Ok)?,
            is_patient,
            starts_failed: self.starts_failed,
        };
        let interval = self.interval.or(is_link.then_some(LINK_INTERVAL));
        Ok(Check {
            name: self.name,
            target: complete_target(self.target, values, vips, names)?,
            interval: interval.map_or_else(|| values.get(&CHECK_INTERVAL, period), Ok)?,
            timeout: self.timeout.map_or_else(|| values.get(&CHECK_TIMEOUT, period), Ok)?,
            thresholds,
            weight: self.weight,
            is_reversed: self.is_reversed,
        })
    }

    /// Whether it asks a Kubernetes API server. Another service may use the same path, and setting `fall` says so.
    fn is_patient(&self, values: &Values) -> Result<bool, ConfigError> {
        Ok(match &self.target {
            _ if self.weight != 0 || self.is_reversed => false,
            CheckTarget::Readyz(_) | CheckTarget::ApiServer(_) => true,
            CheckTarget::Http { url, .. } if self.fall.is_none() && !values.is_set(&CHECK_FALL) => match url.path() {
                "/readyz" | "/livez" => true,
                "/healthz" => values.switch(&CONTROL_PLANE)?,
                _ => false,
            },
            _ => false,
        })
    }
}

fn complete_target(
    target: CheckTarget,
    values: &Values,
    vips: &[IpAddr],
    names: &[Name],
) -> Result<CheckTarget, ConfigError> {
    Ok(match target {
        // A routed VIP answers only once some node's check has passed, so no check may wait for it.
        CheckTarget::ApiServer(access) if server_is_a_vip(&access, vips, names) => CheckTarget::Readyz(access),
        CheckTarget::Http { url, .. } if url.scheme_str() == Some("https") => CheckTarget::Http {
            url,
            ca_file: values.optional(&CHECK_CA_FILE, parse::readable_file)?,
            insecure: values.switch(&CHECK_INSECURE)?,
        },
        CheckTarget::Exec(command) => CheckTarget::Exec(command::with_default_user(command, values)?),
        target => target,
    })
}

/// Whether `--api-server` names one of the VIPs, by its address or by the DNS name that it was given as.
fn server_is_a_vip(access: &KubeAccess, vips: &[IpAddr], names: &[Name]) -> bool {
    let Some(host) = access.server.as_ref().and_then(|url| url.host()) else { return false };
    let named = names.iter().filter(|name| name.text.eq_ignore_ascii_case(host)).flat_map(|name| &name.addresses);
    named.copied().chain(host.trim_matches(['[', ']']).parse()).any(|address| vips.contains(&address))
}

fn target(text: &str, values: &Values) -> Result<Option<CheckTarget>, String> {
    let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
    let local_or_named = || store::kube_access(values).map_err(|error| error.to_string());
    Ok(Some(match kind.to_ascii_lowercase().as_str() {
        "none" if rest.is_empty() => return Ok(None),
        "readyz" if rest.is_empty() => match local_or_named()? {
            access if access.control_plane => CheckTarget::Readyz(access),
            _ => return Err("That is the local API server's /readyz. Add --control-plane.".into()),
        },
        "api-server" if rest.is_empty() => match local_or_named()? {
            access if access.control_plane && access.server.is_some() => CheckTarget::ApiServer(access),
            _ => return Err("Add --control-plane, and name the server with --api-server.".into()),
        },
        "exec" => CheckTarget::Exec(command::parse(rest)?),
        "link" => CheckTarget::Link(parse::link(rest.trim())?),
        "process" => match rest.trim() {
            name if name.is_empty() || name.contains('/') => {
                return Err("Write the process's name, with no directory: process:haproxy".into());
            }
            name => CheckTarget::Process(name.to_owned()),
        },
        "http" | "https" => {
            let url = parse::url(text, &["http", "https"], "http://127.0.0.1:8080/healthz")?;
            CheckTarget::Http { url, ca_file: None, insecure: false }
        }
        "tcp" => {
            let url = parse::url(&format!("tcp:{rest}"), &["tcp"], "tcp://127.0.0.1:443")?;
            match (url.host(), url.port_u16(), url.path()) {
                (Some(host), Some(port), "" | "/") => {
                    CheckTarget::Tcp { host: host.trim_matches(['[', ']']).to_owned(), port }
                }
                _ => return Err("Write a host and a port, with no path: tcp://127.0.0.1:443".into()),
            }
        }
        _ => {
            return Err("Write tcp://HOST:PORT, an http:// or https:// URL, exec:COMMAND, link:NAME, process:NAME, \
                        readyz, api-server, or none."
                .into());
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Group;
    use crate::config::tests::{assert_refused, load_with};

    fn group(flags: &str) -> Result<Group, String> {
        Ok(load_with(&format!("--vip 192.0.2.10 {flags}"), &[])?.settings.groups.remove(0))
    }

    fn of_file(text: &str) -> Result<crate::config::Loaded, String> {
        load_with("--config DIR/f", &[("f", format!("vip: 192.0.2.10\n{text}").as_bytes())])
    }

    #[test]
    fn a_named_api_server_is_checked_unless_it_is_the_vip() {
        let checking = |server| {
            group(&format!("--control-plane --route-table 198 --check api-server --api-server {server}")).unwrap()
        };
        let named = checking("https://127.0.0.1:16443");
        assert!(matches!(named.checks[0].target, CheckTarget::ApiServer(_)));
        assert!(Group { store: None, ..named }.control_plane().is_some());
        assert!(matches!(checking("https://192.0.2.10:6443").checks[0].target, CheckTarget::Readyz(_)));
    }

    #[test]
    fn only_a_check_of_an_api_server_is_patient() {
        for (flags, is_patient) in [
            ("--control-plane", true),
            ("--control-plane --check readyz --check-fall 3", true),
            ("--control-plane --check https://[::1]:6443/healthz", true),
            ("--check https://[::1]:6443/readyz", true),
            ("--check 'fall=2 http://[::1]/readyz'", false),
            ("--check http://[::1]/healthz", false),
            ("--control-plane --check exec:true", false),
        ] {
            assert_eq!(group(flags).unwrap().checks[0].thresholds.is_patient, is_patient, "{flags}");
        }
    }

    #[test]
    fn a_routed_node_waits_for_two_passes_and_a_link_falls_at_once() {
        let counts = |flags| group(flags).map(|it| (it.checks[0].thresholds.rise, it.checks[0].thresholds.fall));
        assert_eq!(counts("--check exec:true"), Ok((1, 2)));
        assert_eq!(counts("--check exec:true --route-table 198"), Ok((2, 2)));
        assert_eq!(counts("--check link:eth1"), Ok((1, 1)));
        assert_eq!(counts("--check 'rise=5 exec:true' --check-rise 3 --check-fall 4"), Ok((5, 4)));
    }

    #[test]
    fn a_list_in_the_file_means_the_same_as_flags_and_as_its_own_description() {
        let file = "script-user: root\ncheck:\n- link:eth1\n- target: exec:test a=b = 'c, d'\n  name: one\n  \
                    interval: 1m 5s\n  weight: -20\n  user: nagios:adm\n  start-failed: True\n  rise:\n- exec:true";
        let loaded = of_file(file).unwrap();
        let flags = "--check link:eth1 --script-user root --check \
                     \"name=one interval=65s weight=-20 user=nagios:adm start-failed=true exec:test a=b = 'c, d'\" \
                     --check exec:true";
        assert_eq!(loaded.settings.groups, [group(flags).unwrap()]);
        let described = load_with("--config DIR/f", &[("f", loaded.description.as_bytes())]).unwrap();
        assert_eq!(described.settings, loaded.settings);
        let users = loaded.settings.groups[0].commands().map(|command| command.user.as_ref().unwrap().to_string());
        assert_eq!(Vec::from_iter(users), ["nagios:adm", "root"]);
    }

    #[test]
    fn a_weight_turns_pre_emption_on_unless_that_is_refused() {
        let delay = |flags| group(&format!("--check 'weight=2 exec:true' {flags}")).unwrap().election.preempt_after;
        assert_eq!(delay(""), Some(Duration::ZERO));
        assert_eq!(delay("--preempt-after 5s"), Some(Duration::from_secs(5)));
        assert_eq!(delay("--preempt-after never"), None);
    }

    #[test]
    fn each_mistake_is_named() {
        for (flags, words) in [
            ("--check 'fal=3 exec:true'", "Did you mean fall?"),
            ("--check 'fall=0 exec:true'", "fall cannot be"),
            ("--check 'fall=1 fall=2 exec:true'", "fall is given twice"),
            ("--check 'user=root tcp://[::1]:80'", "Only an exec: check"),
            ("--check 'weight=5 exec:true' --route-table 198", "no priority"),
            ("--check none --check exec:true", "none beside a check"),
            ("--check process:/usr/sbin/haproxy", "no directory"),
            ("--check-required", "no check decides"),
            ("--check-required --check 'weight=5 exec:true'", "no check decides"),
            ("--witness --route-table 198", "do not vote"),
        ] {
            assert_refused(group(flags), words);
        }
        assert_refused(of_file("check:\n- exec: /bin/true"), "unknown key \"exec\" in check (DIR/f, line 3)");
        assert_refused(of_file("check:\n- fall: 3"), "has no target");
        assert_refused(of_file("check: {target: 'exec:true', user: root fall=1}"), "user cannot be");
        assert_refused(of_file("! priority: 150"), "comment starts with #");
        assert_refused(of_file("priority: ! 150"), "comment starts with #");
        assert_refused(of_file("! the first node\npriority: 150"), "comment starts with #");
    }
}

//! One machine of a lab: its addresses, and running things on it.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::{env, fmt, fs};

use super::namespace::Namespace;
use super::{FIRST_NODE, Finished, MacAddr, OBSERVER, Process, ROUTER, World, ipv4, ipv6};

/// A handle on a node, or on the router, the client or the switch. Clones are the same host.
#[derive(Clone)]
pub struct Host(Arc<Machine>);

struct Machine {
    world: Weak<World>,
    name: String,
    /// The last byte of its addresses, if it is on the bridge.
    number: Option<u8>,
    namespace: Namespace,
    processes: Mutex<Vec<Process>>,
    daemon: Mutex<Option<Process>>,
}

impl Host {
    pub(super) fn new(world: Weak<World>, name: &str, number: Option<u8>) -> Self {
        let host = Self(Arc::new(Machine {
            world,
            name: name.to_owned(),
            number,
            namespace: Namespace::new(name),
            processes: Mutex::default(),
            daemon: Mutex::default(),
        }));
        // A new namespace copies some of the real machine's settings.
        host.enter(|| {
            for links in ["all", "default"] {
                for setting in ["rp_filter", "arp_ignore", "arp_announce", "arp_accept", "proxy_arp", "forwarding"] {
                    set_sysctl(&format!("net/ipv4/conf/{links}/{setting}"), "0");
                }
                set_sysctl(&format!("net/ipv6/conf/{links}/keep_addr_on_down"), "1");
            }
        });
        host.ip("link set dev lo up");
        host
    }

    /// Gives the host a new `eth0`, on the bridge.
    pub fn plug_into(&self, switch: &Host) {
        let (name, mac, namespace) = (self.name(), self.mac(), self.namespace_path());
        switch.ip(&format!(
            "link add name {name} master br0 up type veth peer name eth0 address {mac} netns {namespace}"
        ));
        self.configure_link();
    }

    /// Brings `eth0` up with the host's own addresses and default routes, as its network manager would.
    pub fn configure_link(&self) {
        let mut script = format!(
            "link set dev eth0 up\naddress replace {}/24 dev eth0\naddress replace {}/64 dev eth0 nodad\n",
            self.address(),
            self.address6()
        );
        if self.number() != ROUTER {
            script +=
                &format!("route replace default via {}\nroute replace default via {}", ipv4(ROUTER), ipv6(ROUTER));
        }
        self.ip(&script);
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn address(&self) -> IpAddr {
        ipv4(self.number())
    }

    pub fn address6(&self) -> IpAddr {
        ipv6(self.number())
    }

    pub fn mac(&self) -> MacAddr {
        mac_of(self.number())
    }

    /// Whether the address is on any of the host's links. Prefer what the observer or a client sees.
    pub fn has_address(&self, address: IpAddr) -> bool {
        !self.ip(&format!("-oneline address show to {address}")).is_empty()
    }

    /// Runs `ip` once for each line, and returns what it printed. It must succeed.
    pub fn ip(&self, lines: &str) -> String {
        if lines.contains('\n') {
            self.tool(tool_command("ip").args(["-batch", "-"]), lines)
        } else {
            self.tool(tool_command("ip").args(lines.split_whitespace()), "")
        }
    }

    /// Runs an `nft` script, which must succeed.
    pub fn nft(&self, script: &str) -> String {
        self.tool(tool_command("nft").arg(script), "")
    }

    /// Sets a value under `/proc/sys`, such as `net/ipv4/ip_forward`.
    pub fn sysctl(&self, path: &str, value: &str) {
        self.enter(|| set_sysctl(path, value));
    }

    /// Runs `work` on this host. Sockets that it opens stay there, and can be used from any thread.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.0.namespace.enter(work)
    }

    /// A command for [`Host::spawn`] or [`Host::run`]. It starts in the lab's directory, with only `PATH` set.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.world().directory.path()).env_clear().env("PATH", search_path());
        command
    }

    /// Starts any program on this host. Its output joins the timeline, and it ends with the lab at the latest.
    pub fn spawn(&self, command: &mut Command) -> Process {
        // Hosts share a file system, and one lab's drain must not reach the next lab.
        command.env("VIPD_STATE_DIR", self.world().directory.path().join(format!("state-of-{self}")));
        let process = Process::spawn(self, command);
        let mut processes = self.0.processes.lock().unwrap();
        processes.retain(Process::is_running);
        processes.push(process.clone());
        process
    }

    /// Runs any program on this host to its end.
    pub fn run(&self, command: &mut Command) -> Finished {
        Finished::run(self, command, "")
    }

    /// Adds a line to the timeline, under this host's name.
    pub fn note(&self, text: impl Into<String>) {
        self.world().timeline.note(self.name(), text);
    }

    fn tool(&self, command: &mut Command, input: &str) -> String {
        let finished = Finished::run(self, command, input);
        assert!(
            finished.succeeded(),
            "on {self}, {:?} {input} failed: {}",
            command.get_args().collect::<Vec<_>>(),
            finished.stderr
        );
        finished.stdout
    }

    fn number(&self) -> u8 {
        self.0.number.unwrap_or_else(|| panic!("{self} is not on the bridge"))
    }

    pub(super) fn is_node(&self) -> bool {
        self.0.number.is_some_and(|number| (FIRST_NODE..OBSERVER).contains(&number))
    }

    pub(super) fn has_mac(&self, mac: MacAddr) -> bool {
        self.0.number.map(mac_of) == Some(mac)
    }

    pub(super) fn world(&self) -> Arc<World> {
        self.0.world.upgrade().expect("the lab has been dropped")
    }

    pub(super) fn namespace_path(&self) -> String {
        self.0.namespace.path()
    }

    pub(super) fn daemon_slot(&self) -> &Mutex<Option<Process>> {
        &self.0.daemon
    }

    pub fn kill_everything(&self) {
        let processes = std::mem::take(&mut *self.0.processes.lock().unwrap());
        processes.iter().for_each(Process::destroy);
    }
}

fn set_sysctl(path: &str, value: &str) {
    fs::write(format!("/proc/sys/{path}"), value).unwrap_or_else(|error| panic!("{path}: {error}"));
}

pub(super) fn mac_of(number: u8) -> MacAddr {
    MacAddr::new(2, 0, 0, 0, 0, number)
}

fn tool_command(name: &str) -> Command {
    Command::new(program_path(name))
}

/// To start a program by its bare name on another `PATH`, Rust must fork, which is slow in a process with many labs.
pub(super) fn program_path(name: &str) -> PathBuf {
    find_program(name).unwrap_or_else(|| panic!("{name} is not installed. tests/run installs it."))
}

/// Where [`Host::command`] would find this program.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|directory| directory.join(name)).find(|file| file.is_file())
}

/// Ordinary users often lack the directories with `nft` and `keepalived`.
fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

impl PartialEq for Host {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Host {}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

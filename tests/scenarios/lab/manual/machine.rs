//! A lab host with an `/etc` of its own, and a stand-in for systemd that starts real programs.

use std::collections::{BTreeSet, HashMap};

use super::Page;
use crate::lab::*;

pub struct Machine<'a> {
    lab: &'a Lab,
    pub host: Host,
    enabled: BTreeSet<String>,
    units: HashMap<String, Process>,
}

impl<'a> Machine<'a> {
    pub fn new(lab: &'a Lab, host: &Host) -> Self {
        Self { lab, host: host.clone(), enabled: BTreeSet::new(), units: HashMap::new() }
    }

    pub fn write(&self, path: &str, contents: &str) {
        self.lab.write(&format!("{}{path}", self.host), contents);
    }

    pub fn copy(&self, page: &Page, paths: &[&str]) {
        paths.iter().for_each(|path| self.write(path, &page.file(path)));
    }

    /// Runs one command from each line, and returns the output of those that are not `systemctl`.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let mut output = String::new();
        for line in script.lines() {
            match line.strip_prefix("systemctl ") {
                Some(arguments) => self.systemctl(&Vec::from_iter(arguments.split(' '))),
                None => output += &super::sh(&self.host, &self.with_own_files(line)),
            }
        }
        output
    }

    /// The unit that was started last under this name.
    pub fn unit(&self, name: &str) -> &Process {
        &self.units[name]
    }

    pub fn running_units(&self) -> Vec<&str> {
        self.units.iter().filter(|(_, process)| process.is_running()).map(|(name, _)| name.as_str()).collect()
    }

    /// After a loss of power, it starts the units that are enabled.
    pub fn boot(&mut self) {
        self.host.power_on();
        self.enabled.clone().iter().for_each(|unit| self.start(unit));
    }

    fn systemctl(&mut self, arguments: &[&str]) {
        self.host.note(format!("$ systemctl {}", arguments.join(" ")));
        match *arguments {
            ["enable", "--now", unit] => {
                self.enabled.insert(unit.to_owned());
                self.start(unit);
            }
            ["disable", unit] => assert!(self.enabled.remove(unit), "{unit} is not enabled"),
            ["disable", "--now", unit] => {
                self.systemctl(&["disable", unit]);
                self.stop(unit);
            }
            ["restart", unit] => {
                self.stop(unit);
                self.start(unit);
            }
            ["stop", unit] => self.stop(unit),
            ["kill", "--signal=STOP", unit] => self.unit(unit).freeze(),
            ["kill", "--signal=KILL", unit] => self.unit(unit).kill(),
            _ => panic!("the stand-in for systemctl does not know {arguments:?}"),
        }
    }

    fn stop(&mut self, unit: &str) {
        if let Some(process) = self.units.get(unit) {
            process.terminate();
        }
    }

    fn start(&mut self, unit: &str) {
        // The hosts share one /run, and a killed keepalived's pid may still be taken, so each start has its own files.
        let run = tempfile::tempdir_in(self.lab.path("")).unwrap().keep();
        let arguments = match unit {
            "vipd" => "run --config /etc/vipd/vipd.yaml",
            "keepalived" => {
                "--dont-fork --log-console --no-syslog --vrrp -p RUN/main -r RUN/vrrp -f /etc/keepalived/keepalived.conf"
            }
            "vip-manager" => "--config /etc/default/vip-manager.yml",
            "haproxy" => "-db -f /etc/haproxy/haproxy.cfg",
            "dnsmasq" => "--no-daemon --conf-file=/etc/dnsmasq.d/anycast.conf",
            "bird" => "-f -s RUN/control -c /etc/bird/bird.conf",
            _ => panic!("the stand-in for systemctl has no unit {unit}"),
        };
        let arguments = self.with_own_files(arguments).replace("RUN/", &format!("{}/", run.display()));
        let process = match unit {
            "vipd" => self.host.start_daemon(self.host.command(vipd_path()).args(arguments.split(' '))),
            _ => self.host.spawn(self.host.command(unit).args(arguments.split(' '))),
        };
        process.raise_priority();
        self.units.insert(unit.to_owned(), process);
    }

    /// Points the paths under `/etc` at this machine's own.
    pub fn with_own_files(&self, text: &str) -> String {
        text.replace("/etc/", &format!("{}/etc/", self.lab.path(self.host.name()).display()))
    }
}

//! keepalived and vip-manager on this node. Either would put a VIP on the link whatever vipd has elected.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::processes::{self, Process};

/// keepalived's files may include each other.
const MAX_FILES: usize = 256;

struct Program {
    name: &'static str,
    /// The flags that name its settings file.
    file_flags: &'static [&'static str],
    /// Where its packages keep that file. `*` stands for any name.
    usual_files: &'static [&'static str],
}

const PROGRAMS: [Program; 2] = [
    Program {
        name: "keepalived",
        file_flags: &["-f", "--use-file"],
        usual_files: &["/etc/keepalived/keepalived.conf", "/usr/local/etc/keepalived/keepalived.conf"],
    },
    Program {
        name: "vip-manager",
        file_flags: &["--config"],
        usual_files: &["/etc/default/vip-manager*", "/etc/patroni/*.vip"],
    },
];

/// A program whose settings have one of the VIPs.
#[derive(Debug, PartialEq, Eq)]
pub struct OtherManager {
    pub name: &'static str,
    pub vip: IpAddr,
    /// Where its settings have that VIP, as a sentence.
    pub evidence: String,
}

/// Those that run in this network namespace. One whose settings cannot be read counts too.
pub fn running(vips: &[IpAddr]) -> Vec<OtherManager> {
    let find = |program: &Program| processes::named(&[program.name]).iter().find_map(|it| program.of(it, vips));
    PROGRAMS.iter().filter_map(find).collect()
}

/// Those that systemd starts at the next boot, each with its unit.
pub fn enabled(vips: &[IpAddr]) -> Vec<(String, OtherManager)> {
    let units = Path::new("/etc/systemd/system");
    let is_masked = |unit: &str| fs::read_link(units.join(unit)).is_ok_and(|target| target == Path::new("/dev/null"));
    let mut found = Vec::new();
    for program in &PROGRAMS {
        let wants = matching(&units.join("*.wants"));
        let links = wants.iter().flat_map(|wants| matching(&wants.join(format!("{}*.service", program.name))));
        let names = links.filter_map(|link| Some(link.file_name()?.to_str()?.to_owned()));
        for unit in names.filter(|unit| !is_masked(unit)) {
            found.extend(program.in_files(program.usual_files(), vips).map(|manager| (unit, manager)));
        }
    }
    found
}

impl Program {
    fn usual_files(&self) -> Vec<PathBuf> {
        self.usual_files.iter().flat_map(|pattern| matching(Path::new(pattern))).collect()
    }

    fn of(&self, process: &Process, vips: &[IpAddr]) -> Option<OtherManager> {
        if let Some(vip) = process.flag("--ip").and_then(|text| first_of(vips, text)) {
            return Some(OtherManager { name: self.name, vip, evidence: format!("its command line has {vip}") });
        }
        let named = self.file_flags.iter().find_map(|flag| process.flag(flag));
        self.in_files(named.map_or_else(|| self.usual_files(), |file| vec![process.path_of(file)]), vips)
    }

    fn in_files(&self, mut files: Vec<PathBuf>, vips: &[IpAddr]) -> Option<OtherManager> {
        let found = |vip, evidence| Some(OtherManager { name: self.name, vip, evidence });
        let mut unreadable = None;
        for _ in 0..MAX_FILES {
            let Some(file) = files.pop() else { break };
            let text = match fs::read(&file) {
                Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
                Err(why) => {
                    unreadable = Some(format!("{} may have it, and cannot be read: {why}", file.display()));
                    continue;
                }
            };
            for line in text.lines().filter_map(|line| line.split(['#', '!']).next()) {
                if let Some(vip) = first_of(vips, line) {
                    return found(vip, format!("{} has {vip}", file.display()));
                }
                if let [word, pattern] = line.split_whitespace().collect::<Vec<_>>()[..]
                    && word.starts_with("include")
                {
                    files.extend(matching(&file.with_file_name("").join(pattern.trim_matches('"'))));
                }
            }
        }
        found(*vips.first()?, unreadable?)
    }
}

/// The first of the VIPs that the text has as a word.
fn first_of(vips: &[IpAddr], text: &str) -> Option<IpAddr> {
    let words = text.split(|letter: char| !letter.is_ascii_hexdigit() && !".:".contains(letter));
    words.filter_map(|word| word.parse().ok()).find(|address| vips.contains(address))
}

/// The paths that exist and match a pattern, whose last part may have one `*`.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let Some((directory, (start, end))) = pattern.parent().zip(name.split_once('*')) else {
        return Vec::from_iter(pattern.exists().then(|| pattern.to_owned()));
    };
    let is_match = |name: &str| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| is_match(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vip_is_found_in_included_files_but_not_in_comments_or_longer_addresses() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
        write("web.conf", "virtual_ipaddress {\n 192.0.2.100/24 dev eth0 # 192.0.2.2\n 2001:DB8::0:64 }");
        let finds = |vip: &str| PROGRAMS[0].in_files(vec![directory.path().join("main")], &[vip.parse().unwrap()]);

        write("main", "! 192.0.2.1\r\ninclude *.conf\r\n");
        assert!(finds("192.0.2.100").is_some_and(|it| it.evidence.ends_with("web.conf has 192.0.2.100")));
        assert!(finds("2001:db8::64").is_some());
        write("main", "! 192.0.2.1\r\ninclude main\r\ninclude *.conf\r\n");
        assert_eq!(["192.0.2.1", "192.0.2.2", "192.0.2.10"].map(finds), [None, None, None]);
    }
}

//! Looks up users and groups. It asks `getent`, since a static binary cannot load the host's modules for LDAP or sssd.

use std::process::{Command, Stdio};

use crate::config::User;

#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Account {
    /// It blocks for as long as the host's directory service takes.
    pub fn look_up(user: &User) -> Result<Self, String> {
        let unreadable = || format!("getent's entry for {user} cannot be read");
        let fields = entry("passwd", &user.name)?.ok_or_else(|| format!("there is no user {}", user.name))?;
        let [name, _, uid, primary_gid, _, home, ..] = &fields[..] else { return Err(unreadable()) };
        let gid = match &user.group {
            Some(group) => entry("group", group)?.ok_or_else(|| format!("there is no group {group}"))?.get(2).cloned(),
            None => Some(primary_gid.clone()),
        };
        let (uid, gid) = uid.parse().ok().zip(gid.and_then(|gid| gid.parse().ok())).ok_or_else(unreadable)?;
        Ok(Self { name: name.clone(), uid, gid, home: home.clone() })
    }
}

fn entry(database: &str, key: &str) -> Result<Option<Vec<String>>, String> {
    let output = Command::new("getent").args([database, key]).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("getent, which looks up {key}, does not run: {error}"))?;
    let line = String::from_utf8_lossy(&output.stdout);
    Ok(output.status.success().then(|| line.trim_end().split(':').map(str::to_owned).collect()))
}

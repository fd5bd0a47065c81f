//! A VLAN link, named as kube-vip and `ip` name it.

use std::fmt;

/// The kernel allows no longer a name for a link.
const MAX_NAME_LEN: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vlan {
    pub parent: String,
    pub id: u16,
}

impl Vlan {
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        let parts = text.split_once('.').filter(|(parent, _)| !parent.is_empty() && is_name(parent));
        let (parent, id) = parts.ok_or("Write a link, a dot and the VLAN's ID, such as eth0.200.")?;
        let id = id.parse().ok().filter(|id| (1..=4094).contains(id)).ok_or("Choose an ID from 1 to 4094.")?;
        let vlan = Self { parent: parent.into(), id };
        if vlan.to_string().len() > MAX_NAME_LEN {
            return Err(format!("A link's name has at most {MAX_NAME_LEN} characters, so make this link yourself."));
        }
        Ok(vlan)
    }
}

impl fmt::Display for Vlan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.parent, self.id)
    }
}

//! A group whose VIPs are leased by DHCP.

use super::Name;

/// DHCPv6 has room for no longer an identifier.
const MAX_NAME_LEN: usize = 120;
const MAX_LABEL_LEN: usize = 63;

/// A name that a DHCP server can put in DNS. A final dot is dropped.
pub fn host_name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| label.len() <= MAX_LABEL_LEN && !label.starts_with('-') && !label.ends_with('-');
    match Name::is_one(text) && name.len() <= MAX_NAME_LEN && name.split('.').all(is_label) {
        true => Ok(name.to_owned()),
        false => Err(format!(
            "Write a host name such as api or api.example.com: letters, digits and inner hyphens, \
             at most {MAX_LABEL_LEN} between dots and {MAX_NAME_LEN} in all."
        )),
    }
}

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::ByteString;
use proptest::prelude::*;

use super::*;
use crate::config::tests::{assert_refused, load_with};

fn key(byte: u8) -> String {
    BASE64_STANDARD.encode([byte; 32])
}

fn file() -> String {
    format!(
        "[Interface]\nAddress = 10.0.0.100/24, fd00::100/64\nPrivateKey = {}\nListenPort = 51820\n\n\
         [Peer]\nPublicKey = {}\nEndpoint = 203.0.113.1:51820\nAllowedIPs = 10.0.0.1/24\nAllowedIPs = fd00::1\n",
        key(1),
        key(2)
    )
}

/// An entry in kube-vip's form, for the address 10.0.0.NUMBER.
pub fn entry(number: u8) -> String {
    format!(
        "t{number}:\n  vip: 10.0.0.{number}/24\n  privateKey: {}\n  peerPublicKey: {}\n  \
         peerEndpoint: vpn.example:51820\n  allowedIPs:\n    - 10.0.0.0/24\n  listenPort: 5180{number}\n",
        key(number),
        key(200)
    )
}

pub fn secret(key: &str, text: &str) -> Result<Vec<Entry>, String> {
    entries_of(&[(key.to_owned(), ByteString(text.into()))].into(), &mut Vec::new())
}

fn load(flags: &str, text: &str) -> Result<(Tunnel, Vec<String>), String> {
    let loaded = load_with(&format!("--wireguard-config DIR/wg0.conf {flags}"), &[("wg0.conf", text.as_bytes())])?;
    assert!(!format!("{loaded:?}").contains(&key(1)) && !format!("{loaded:?}").contains("[1, 1, 1"));
    Ok((loaded.settings.wireguard.unwrap().tunnels.remove(0), loaded.warnings))
}

#[test]
fn a_wg_quick_file_is_read_as_people_write_it() {
    let (tunnel, warnings) = load("--vip 10.0.0.100", &file()).unwrap();
    let Tunnel { name, addresses, listen_port, mtu, endpoint, allowed_ips, keepalive_seconds, .. } = &tunnel;
    assert_eq!(
        format!("{name} {addresses:?} {listen_port:?} {mtu} {endpoint} {allowed_ips:?} {keepalive_seconds}"),
        "wg0 [10.0.0.100, fd00::100] Some(51820) 1420 203.0.113.1:51820 [10.0.0.0/24, fd00::1/128] 25"
    );
    assert_eq!((tunnel.private_key.expose(), tunnel.peer_key.expose(), warnings.len()), ([1; 32], [2; 32], 0));

    let untidy = file().replace("[Peer]", "PostUp = true\n\t[peer] # the router").replace("Address = ", "address=");
    let untidy = format!("\u{feff}{untidy}PersistentKeepalive = Off").replace('\n', " \r\n");
    let (same, warnings) = load("--services", &untidy).unwrap();
    assert_eq!(same, tunnel);
    assert!(matches!(&warnings[..], [warning] if warning.contains("wg0.conf: PostUp is ignored")), "{warnings:?}");
    assert_eq!(secret("wg0.conf", &untidy).unwrap()[0].tunnel, Ok(tunnel));
}

#[test]
fn a_mistake_in_a_file_is_named() {
    for (right, wrong, expected) in [
        ("ListenPort", "ListenProt", "Line 4 is not a setting"),
        ("ListenPort = 51820", "ListenPort = 70000", "Its ListenPort is not valid"),
        ("ListenPort = 51820", "MTU = 1400\nMTU = 1300", "more than one MTU"),
        ("AQE=", "AQ=", "Its PrivateKey is not valid"),
        ("Endpoint = 203.0.113.1:51820", "", "It has no Endpoint"),
        ("203.0.113.1:51820", "203.0.113.1", "Write a host and a port"),
        ("203.0.113.1:", "203.0.113.256:", "Write a host and a port"),
        ("AllowedIPs = fd00::1", "[Peer]", "second [Peer]"),
        ("fd00::1\n", "10.1.0.0/16,".repeat(256).as_str(), "more than 256"),
        ("10.0.0.100/24", "127.0.0.1", "loopback"),
        ("10.0.0.100/24", "10.0.0.101", "Add --vip 10.0.0.101"),
    ] {
        assert_refused(load("--vip 10.0.0.100", &file().replace(right, wrong)), expected);
    }
    assert_refused(load("--vip 10.0.0.100 --route-table 198", &file()), "announced by a route");
    assert_refused(load("--vip 10.0.0.100 --wireguard-config DIR/wg0.conf", &file()), "the same name");
}

#[test]
fn kube_vips_secret_is_read_entry_by_entry() {
    let text = [entry(1), entry(2).replace("privateKey", "key"), entry(3).replace("t3", "much-too-long-a-name")];
    let entries = secret("tunnels", &text.concat()).unwrap();
    let [good, keyless, misnamed] = &entries[..] else { panic!("{entries:?}") };
    let tunnel = good.tunnel.as_ref().unwrap();
    assert_eq!((&*tunnel.name, tunnel.listen_port, tunnel.keepalive_seconds), ("t1", Some(51801), 5));
    assert_eq!(tunnel.endpoint, Endpoint::Name("vpn.example".into(), 51820));
    assert_eq!(keyless.address, Some([10, 0, 0, 2].into()));
    assert_eq!(keyless.tunnel, Err("It has no privateKey. Add one.".into()));
    assert_eq!((&*misnamed.name, misnamed.tunnel.is_err()), ("at line 17", true));

    for (key, text, expected) in
        [("privateKey", "", "older kube-vip"), ("other", "", "no key `tunnels`"), ("tunnels", "a: [", "not valid YAML")]
    {
        assert!(secret(key, text).is_err_and(|why| why.contains(expected)), "{key}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_message_repeats_a_key_wherever_it_is_typed(at in 0..240_usize, after in "[\n :=,]{0,3}", twice: bool) {
        let typed = format!("{}{after}", key(9)).repeat(1 + usize::from(twice));
        for (name, mut text) in [("tunnels", entry(1)), ("wg0.conf", file())] {
            text.insert_str(at.min(text.len()), &typed);
            let shown = format!("{:?}", secret(name, &text));
            prop_assert!(!shown.contains(&key(9)[..16]) && !shown.contains(&key(1)[..16]), "{shown}");
        }
    }
}

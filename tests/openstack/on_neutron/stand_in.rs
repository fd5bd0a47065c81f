//! What the lab's cloud cannot give: Nova, and answers that no working cloud would send.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread;

use super::*;

const ROOT: &str = "http://127.0.0.1:5000";

/// The status, with any headers after it, and the body.
fn answer(path: &str) -> (String, String) {
    let ok = |body: Value| ("200 OK".to_owned(), body.to_string());
    let next = |href: &str| json!([{ "rel": "next", "href": href }]);
    let port =
        json!({ "id": "p", "name": "found", "network_id": "n", "mac_address": "fa:16:3e:00:00:01", "fixed_ips": [] });
    match path {
        "/v3/auth/tokens" => {
            let service = |kind| json!({ "type": kind, "endpoints": [{ "interface": "public", "url": ROOT }] });
            let token = json!({ "token": { "catalog": [service("network"), service("compute")] } });
            ("201 Created\r\nx-subject-token: t".into(), token.to_string())
        }
        "/sparse/v3/auth/tokens" => {
            let token = json!({ "token": { "catalog": sparse_catalog() } });
            ("201 Created\r\nx-subject-token: t".into(), token.to_string())
        }
        "/v2.0/ports?name=found" => ok(json!({ "ports": [port] })),
        "/moved/v3/auth/tokens" => (format!("308 Permanent Redirect\r\nlocation: {ROOT}/v3/auth/tokens"), "".into()),
        "/portal/v3/auth/tokens" => ("200 OK".into(), "<html>Sign in</html>".into()),
        "/proxy/v3/auth/tokens" => ("502 Bad Gateway".into(), "<html>\u{1b}[2J</html>".into()),
        "/v2.0/ports?name=huge" => ("200 OK".into(), " ".repeat(17 << 20)),
        "/v2.0/ports?name=deep" => ("200 OK".into(), "[".repeat(100_000)),
        "/v2.0/ports?name=endless" => ok(json!({ "ports": [port], "ports_links": next(path) })),
        // The name is a pattern to Nova, and the link has the address that Nova has behind its proxy.
        "/servers?name=cp.1." => ok(json!({
            "servers": [{ "id": "other", "name": "cp(1)-old" }], "servers_links": next("http://127.0.0.1:1/servers?2"),
        })),
        "/servers?2" => ok(json!({ "servers": [{ "id": "s", "name": "cp(1)" }] })),
        "/v2.0/ports?device_id=s" => ok(json!({ "ports": [port] })),
        "/v2.0/subnets?network_id=n" => {
            ok(json!({ "subnets": [{ "id": "4", "network_id": "n", "cidr": "10.0.0.0/8" }] }))
        }
        _ => ("404 Not Found".into(), "".into()),
    }
}

/// Each entry has a shape that keystoneauth or gophercloud accepts. Nothing listens at the last address.
fn sparse_catalog() -> Value {
    json!([
        { "type": "volume" },
        { "type": "image", "endpoints": null },
        { "name": "no type", "endpoints": [{ "interface": "public", "url": ROOT }] },
        { "type": "dns", "endpoints": [{ "publicURL": ROOT }, { "interface": "public", "url": null }] },
        { "type": "network", "endpoints": [] },
        { "type": "network", "endpoints": [
            { "interface": "public", "region": "OnlyName", "url": ROOT },
            { "interface": "public", "region": "EmptyId", "region_id": "", "url": ROOT },
            { "interface": "public", "region": null, "region_id": "OnlyId", "url": format!("{ROOT}/v2.0/") },
            { "interface": "public", "region": "Name", "region_id": "Id", "url": ROOT },
            { "interface": "public", "region": "Last", "url": "http://127.0.0.1:1" },
        ] },
    ])
}

fn serve(listener: TcpListener) {
    for stream in listener.incoming() {
        let mut stream = BufReader::new(stream.unwrap());
        let head: Vec<String> = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        stream.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
        let (status, body) = answer(head[0].split(' ').nth(1).unwrap());
        write!(stream.get_mut(), "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).ok();
    }
}

#[test]
fn a_server_is_found_by_name_and_senseless_answers_end_in_an_error() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let listener = a.enter(|| TcpListener::bind("127.0.0.1:5000").unwrap());
    thread::spawn(|| serve(listener));
    let check = |path: &str, words: &str| {
        lab.write("cloud.conf", format!("[Global]\nauth-url={ROOT}{path}\ntoken=t\ntenant-id=1\n"));
        openstack(&a, &format!("check --vip {VIP} --credentials cloud.conf {words}"))
    };

    // It got as far as the subnets of that server's port.
    expect(check("", "--server cp(1)"), 2, &["server \"cp(1)\" is on no network that has a subnet"]);

    expect(check("/moved", ""), 1, &["redirects to http://127.0.0.1:5000/v3"]);
    expect(check("/portal", ""), 1, &["not its API's"]);
    assert!(!expect(check("/proxy", ""), 1, &["answered 502 Bad Gateway"]).contains("html"));
    expect(check("", "--port huge"), 1, &["more than 16 MiB"]);
    expect(check("", "--port deep"), 1, &["not its API's"]);
    expect(check("", "--port endless"), 1, &["list of ports does not end"]);
}

#[test]
fn neutron_is_found_in_any_catalog_that_other_clients_accept() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let listener = a.enter(|| TcpListener::bind("127.0.0.1:5000").unwrap());
    thread::spawn(|| serve(listener));
    let check = |region: &str| {
        lab.write("cloud.conf", format!("[Global]\nauth-url={ROOT}/sparse\ntoken=t\ntenant-id=1\nregion={region}\n"));
        openstack(&a, &format!("check --vip {VIP} --credentials cloud.conf --port found"))
    };

    // It got as far as the subnets of that port. With no region, the first endpoint is used.
    for region in ["OnlyName", "EmptyId", "OnlyId", "Name", "Id", ""] {
        expect(check(region), 2, &["is on no network that has a subnet"]);
    }
    expect(check("Last"), 1, &["127.0.0.1:1 refused the connection"]);
    expect(check("Other"), 2, &["no public network endpoint in Other", "public in OnlyName"]);
}

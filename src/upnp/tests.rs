//! Answers that miniupnpd never gives. The scenarios use the real one.

use std::net::SocketAddr;

use roxmltree::Document;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::gateway::{Control, Dialler, MAX_ANSWER_LEN, controls};
use super::search::Link;
use super::*;

const WEB: Mapping = Mapping { transport: Transport::Tcp, port: 80, service: "x/<web>" };

#[test]
fn only_a_gateway_on_the_link_with_an_http_location_is_believed() {
    let link = Link { index: 2, name: "eth0".into(), subnets: vec!["192.0.2.0/24".parse().unwrap()], routers: vec![] };
    let good = "HTTP/1.1 200 OK\r\nSt: urn:schemas-upnp-org:device:InternetGatewayDevice:1\r\nEXT:\r\n\
                Location : http://192.0.2.1:5000/root.xml\r\n";
    let read = |from: &str, text: &str| link.read_answer(from.parse().unwrap(), text.as_bytes());
    assert_eq!(read("192.0.2.1:1900", good).unwrap().location, "http://192.0.2.1:5000/root.xml");
    assert_eq!(read("198.51.100.1:1900", good), None);
    for (right, wrong) in [("http:", "file:"), ("InternetGateway", "Media"), ("200", "404"), ("Location", "Place")] {
        assert_eq!(read("192.0.2.1:1900", &good.replace(right, wrong)), None, "{wrong}");
    }
    (0..good.len()).for_each(|len| drop(read("192.0.2.1:1900", &good[..len])));
}

#[test]
fn a_control_url_may_be_whole_or_relative_to_either_base() {
    for (base, control, url) in [
        ("", "/ctl", "http://192.0.2.1:5000/ctl"),
        ("", " ctl?a=1 ", "http://192.0.2.1:5000/ctl?a=1"),
        ("<URLBase>http://192.0.2.1:81/</URLBase>", "/ctl", "http://192.0.2.1:81/ctl"),
        ("", "http://192.0.2.1:82/ctl", "http://192.0.2.1:82/ctl"),
    ] {
        let service =
            |kind| format!("<service><serviceType>{kind}</serviceType><controlURL>{control}</controlURL></service>");
        let text = format!("<root xmlns='urn:x'>{base}<device>{}{}</device></root>", service("other"), service("wan"));
        let location = "http://192.0.2.1:5000/root.xml".parse().unwrap();
        let found = controls(&Document::parse(&text).unwrap(), &location, &["wan"]);
        assert_eq!(found, [Control { service: "wan", url: url.parse().unwrap() }]);
    }
}

/// A gateway on the loopback link, whose URL names another host. It gives these answers in turn, and returns the requests.
async fn gateway_that_answers(answers: Vec<String>) -> (Gateway, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host: SocketAddr = listener.local_addr().unwrap();
    let server = tokio::spawn(async move {
        let mut requests = Vec::new();
        for answer in answers {
            let (mut client, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"</s:Envelope>\r\n") {
                assert_ne!(client.read_buf(&mut request).await.unwrap(), 0);
            }
            requests.push(String::from_utf8(request).unwrap());
            let _ = client.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{answer}").as_bytes()).await;
        }
        requests
    });
    let control = Control { service: "wan", url: format!("http://127.0.0.2:{}/ctl", host.port()).parse().unwrap() };
    let dialler = Dialler { source: host.ip(), link: "lo".into(), host };
    (Gateway { dialler, location: control.url.clone(), control, external_address: None }, server)
}

fn refusal(code: u16) -> String {
    format!("<e><errorCode>{code}</errorCode></e>")
}

fn entry(client: &str, description: &str) -> String {
    format!(
        "<e><NewInternalClient>{client}</NewInternalClient><NewInternalPort>80</NewInternalPort>\
         <NewPortMappingDescription>{description}</NewPortMappingDescription></e>"
    )
}

#[tokio::test]
async fn a_gateway_with_only_permanent_leases_gets_one_and_a_name_stays_text() {
    let (gateway, server) = gateway_that_answers(vec![refusal(714), refusal(725), "<e/>".into()]).await;
    gateway.open(WEB, 600).await.unwrap();
    let requests = server.await.unwrap();
    assert!(requests[1].contains("<NewLeaseDuration>600<") && requests[2].contains("<NewLeaseDuration>0<"));
    assert!(requests[2].contains(">vipd x/&lt;web&gt;<"));
}

/// Any further request would find the server gone, and fail.
#[tokio::test]
async fn a_mapping_of_something_else_is_only_read() {
    let (others, admins) = (entry("192.0.2.9", "vipd x/web"), entry("127.0.0.1", "by hand"));
    let (gateway, _server) = gateway_that_answers(vec![others.clone(), others, admins.clone(), admins]).await;
    assert!(matches!(gateway.open(WEB, 600).await, Err(Error::Taken { .. })));
    assert!(!gateway.close(WEB).await.unwrap());
    gateway.open(WEB, 600).await.unwrap();
    assert!(!gateway.close(WEB).await.unwrap());
}

#[tokio::test]
async fn an_answer_that_is_too_long_too_deep_or_has_entities_is_an_error() {
    let long = format!("<e>{}</e>", "a".repeat(MAX_ANSWER_LEN));
    for answer in [long, "<e>".repeat(20_000), "<!DOCTYPE e [<!ENTITY a 'b'>]><e>&a;</e>".into(), String::new()] {
        let (gateway, _server) = gateway_that_answers(vec![answer]).await;
        assert!(matches!(gateway.open(WEB, 600).await, Err(Error::BadAnswer(..))));
    }
}

//! Reads a gateway's description, and calls its actions by SOAP.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{CONNECTION, CONTENT_TYPE};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode, Uri};
use roxmltree::{Document, Node};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::Error;
use super::search::{Answer, Link};
use crate::config::parse;
use crate::http::dial::{Connection, DialError, authority_of, excerpt, port_of};

const CONNECTIONS: &[&str] = &[
    "urn:schemas-upnp-org:service:WANIPConnection:2",
    "urn:schemas-upnp-org:service:WANIPConnection:1",
    "urn:schemas-upnp-org:service:WANPPPConnection:1",
];
const FIREWALLS: &[&str] = &["urn:schemas-upnp-org:service:WANIPv6FirewallControl:1"];
const DEADLINE: Duration = Duration::from_secs(3);
/// miniupnpd's description has 3 KiB.
pub(super) const MAX_ANSWER_LEN: usize = 64 << 10;
const MAX_CONTROLS: usize = 4;

/// A gateway, as one of this node's addresses talks to it.
pub struct Gateway {
    pub(super) dialler: Dialler,
    /// The URL of its description.
    pub(super) location: Uri,
    pub(super) control: Control,
    /// Where clients reach an IPv4 address's ports.
    pub external_address: Option<IpAddr>,
}

#[derive(Clone)]
pub(super) struct Dialler {
    pub source: IpAddr,
    pub link: String,
    pub host: SocketAddr,
}

/// One of a gateway's services.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Control {
    pub service: &'static str,
    pub url: Uri,
}

/// The text of each element of an answer, by its name.
pub(super) type Fields = BTreeMap<String, String>;

impl Gateway {
    /// `source` must be on the link with this index. A search takes seconds, so the last gateway is tried first.
    pub async fn find(source: IpAddr, link: u32, last: Option<Self>) -> Result<Self, Error> {
        if let Some(Self { dialler, location, .. }) = last
            && let Ok(gateway) = Self::describe(dialler, &location).await
        {
            return Ok(gateway);
        }
        let link = Link::read(link)?;
        let mut failure = Error::NoGateway(link.name.clone());
        for Answer { host, location } in link.search(source.is_ipv6()).await? {
            match Self::describe(Dialler { source, link: link.name.clone(), host }, &location).await {
                Ok(gateway) => return Ok(gateway),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn describe(dialler: Dialler, location: &Uri) -> Result<Self, Error> {
        let (_, text) = dialler.exchange(location, Request::builder(), String::new()).await?;
        let description = dialler.parse(&text)?;
        let gateway =
            |control| Self { dialler: dialler.clone(), location: location.clone(), control, external_address: None };
        if dialler.source.is_ipv6() {
            let firewall = controls(&description, location, FIREWALLS).into_iter().next();
            return firewall.map(gateway).ok_or(Error::NoService("IPv6 pinholes"));
        }
        // A DSL router lists several connections, of which only one is up.
        let connections = controls(&description, location, CONNECTIONS);
        for mut connection in connections.iter().cloned().map(gateway) {
            let answer = connection.call("GetExternalIPAddress", &[]).await.unwrap_or_default();
            let address = answer.get("NewExternalIPAddress").and_then(|text| parse::unicast(text).ok());
            connection.external_address = address.filter(IpAddr::is_ipv4);
            if connection.external_address.is_some() {
                return Ok(connection);
            }
        }
        connections.into_iter().next().map(gateway).ok_or(Error::NoService("port mappings"))
    }

    /// The arguments must be in the order of the action's specification.
    pub(super) async fn call(&self, action: &str, arguments: &[(&str, String)]) -> Result<Fields, Error> {
        let Control { service, url } = &self.control;
        let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let arguments =
            String::from_iter(arguments.iter().map(|(name, it)| format!("<{name}>{}</{name}>", escape(it))));
        let envelope = format!(
            "<?xml version=\"1.0\"?>\r\n<s:Envelope xmlns:s=\"http://schemas.xmlsoap.org/soap/envelope/\" \
             s:encodingStyle=\"http://schemas.xmlsoap.org/soap/encoding/\"><s:Body>\
             <u:{action} xmlns:u=\"{service}\">{arguments}</u:{action}></s:Body></s:Envelope>\r\n"
        );
        let request = Request::builder().method("POST").header(CONTENT_TYPE, "text/xml; charset=\"utf-8\"");
        let request = request.header("SOAPAction", format!("\"{service}#{action}\""));
        let (status, text) = self.dialler.exchange(url, request, envelope).await?;
        let answer = self.dialler.parse(&text)?;
        let field = |node: Node| (node.tag_name().name().to_owned(), excerpt(node.text().unwrap_or_default()));
        let mut fields = Fields::from_iter(answer.descendants().filter(Node::is_element).map(field));
        match fields.get("errorCode").and_then(|code| code.parse().ok()) {
            Some(code) => {
                Err(Error::Refused { code, description: fields.remove("errorDescription").unwrap_or_default() })
            }
            None if status.is_success() => Ok(fields),
            None => Err(self.dialler.bad_answer(format!("answered {status}"))),
        }
    }
}

impl Dialler {
    /// Only the URL's port and path are used. An IPv6 gateway answers from one of its addresses and names another.
    async fn exchange(&self, url: &Uri, request: Builder, body: String) -> Result<(StatusCode, String), Error> {
        let socket = if self.source.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        socket.bind_device(Some(self.link.as_bytes()))?;
        socket.bind(SocketAddr::new(self.source, 0))?;
        let mut target = self.host;
        target.set_port(port_of(url));
        let unreachable = |error| Error::Unreachable(target.ip(), error);
        let exchange = async {
            let tcp = socket.connect(target).await.map_err(|error| unreachable(DialError::from_cause(&error)))?;
            let mut connection = Connection::over(tcp, target).await.map_err(unreachable)?;
            let request = request.uri(url).header(CONNECTION, "close");
            let (head, body) = connection.send(request, body.into()).await.map_err(unreachable)?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_LEN).collect().await;
            let body = body.map_err(|why| self.bad_answer(format!("sent an answer that cannot be read: {why}")))?;
            Ok((head.status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
        };
        let late = || self.bad_answer(format!("did not answer within {} s", DEADLINE.as_secs()));
        timeout(DEADLINE, exchange).await.unwrap_or_else(|_| Err(late()))
    }

    /// The parser accepts no DTD, and so expands no entities.
    fn parse<'a>(&self, text: &'a str) -> Result<Document<'a>, Error> {
        Document::parse(text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\0'))
            .map_err(|why| self.bad_answer(format!("sent no valid XML: {}", excerpt(&why.to_string()))))
    }

    pub fn bad_answer(&self, what: String) -> Error {
        Error::BadAnswer(self.host.ip(), what)
    }
}

/// The description's services of these kinds.
pub(super) fn controls(description: &Document, location: &Uri, kinds: &[&'static str]) -> Vec<Control> {
    let child = |node: Node, name: &str| {
        Some(node.children().find(|child| child.tag_name().name() == name)?.text()?.trim().to_owned())
    };
    let base = child(description.root_element(), "URLBase").and_then(|url| url.parse().ok());
    let base = base.as_ref().filter(|url: &&Uri| url.host().is_some()).unwrap_or(location);
    let control = |node: Node| {
        let kind = child(node, "serviceType")?;
        let service = *kinds.iter().find(|known| **known == kind)?;
        let url = match child(node, "controlURL")? {
            whole if whole.contains("://") => whole,
            path => format!("http://{}/{}", authority_of(base), path.trim_start_matches('/')),
        };
        Some(Control { service, url: url.parse().ok()? })
    };
    description.descendants().filter_map(control).take(MAX_CONTROLS).collect()
}

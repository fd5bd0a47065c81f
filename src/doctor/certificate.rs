//! Whether each API server's certificate names the endpoint that clients dial.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::cluster::Cluster;
use super::{Case, Finding, Report, list};
use crate::config::{Group, KubeAccess};
use crate::http::dial::{DialError, excerpt, host_of};
use crate::http::tls::{Tls, Trust};
use crate::kubernetes::CredentialLoader;

const CHECK: &str = "the API servers' certificates";
const DEADLINE: Duration = Duration::from_secs(5);

pub async fn examine(case: &Case<'_>, group: &Group, cluster: Option<&Cluster>, report: &mut Report) {
    let Some(access) = group.control_plane() else { return };
    let mut servers = cluster.map(|cluster| cluster.servers.clone()).unwrap_or_default();
    servers.retain(|server| !group.election.vips.contains(&server.ip()));
    servers.push((Ipv4Addr::LOCALHOST, access.port).into());
    let mut shown: Vec<(SocketAddr, CertificateDer)> = Vec::new();
    for (&server, fetched) in servers.iter().zip(join_all(servers.iter().copied().map(fetch)).await) {
        // The local server comes last. It is usually one of the others, and may not listen on the loopback address.
        let is_local = server.ip().is_loopback();
        match fetched {
            Ok(certificate) if is_local && shown.iter().any(|(_, other)| *other == certificate) => {}
            Ok(certificate) => shown.push((server, certificate)),
            Err(_) if is_local && !shown.is_empty() => {}
            Err(why) => report.skipped(CHECK, format!("{server} {why}")),
        }
    }
    if shown.is_empty() {
        return;
    }
    report.checked(CHECK);
    for name in endpoints(case, group, access).await {
        let mut finding = Finding::new("certificate", format!("the API certificate does not name {name}")).fix(format!(
            "Add {name} to kubeadm's `apiServer.certSANs`, or to k3s's `tls-san`. With kubeadm, move apiserver.crt and \
             apiserver.key aside on each such node, run `kubeadm init phase certs apiserver --config FILE`, and \
             restart the server."
        ));
        let lacking =
            shown.iter().filter_map(|(server, it)| Some(format!("{server} has {}", names_instead(it, &name)?)));
        finding.evidence.extend(lacking);
        if !finding.evidence.is_empty() {
            report.found(finding);
        }
    }
}

/// The VIPs, unless the settings or the kubeconfig show that clients know them by a DNS name.
async fn endpoints(case: &Case<'_>, group: &Group, access: &KubeAccess) -> Vec<String> {
    let vips = &group.election.vips;
    let url = CredentialLoader::new(access).current().ok().and_then(|credential| credential.server.clone());
    let host = url.as_ref().map(host_of);
    if let Some(host) = host.filter(|host| host.parse::<IpAddr>().is_err())
        && let Ok(Ok(mut found)) = timeout(DEADLINE, lookup_host((host, 0))).await
        && found.any(|address| vips.contains(&address.ip()))
    {
        return vec![host.to_owned()];
    }
    let name_of = |vip: &IpAddr| case.loaded.names.iter().find(|name| name.addresses.contains(vip));
    vips.iter().map(|vip| name_of(vip).map_or_else(|| vip.to_string(), |name| name.text.clone())).collect()
}

/// Shakes hands as a client of the VIP would, with no server name. Nothing is sent, so nothing need be trusted.
async fn fetch(server: SocketAddr) -> Result<CertificateDer<'static>, String> {
    let (tls, name) = (Tls::new(Trust::Anyone, None), server.ip().to_string());
    let handshake = async { tls.handshake(&name, TcpStream::connect(server).await?).await };
    let stream = timeout(DEADLINE, handshake).await.map_err(|_| "did not answer in time")?;
    let stream = stream.map_err(|error| DialError::from_cause(&error).to_string())?;
    Ok(stream.get_ref().1.peer_certificates().and_then(<[_]>::first).ok_or("showed no certificate")?.clone())
}

/// `None` if the certificate is valid for the name.
fn names_instead(certificate: &CertificateDer, name: &str) -> Option<String> {
    let name = ServerName::try_from(name).ok()?;
    let verified =
        ParsedCertificate::try_from(certificate).and_then(|it| rustls::client::verify_server_name(&it, &name));
    Some(match verified.err()? {
        Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. }) => {
            // They read `DnsName("kubernetes")` and `IpAddress(192.0.2.1)`.
            let bare = presented.iter().map(|it| it.split_once('(').map_or(&**it, |it| it.1.trim_matches(['"', ')'])));
            format!("one for {}", if presented.is_empty() { "no name".into() } else { excerpt(&list(bare)) })
        }
        other => format!("one that cannot be read ({other})"),
    })
}

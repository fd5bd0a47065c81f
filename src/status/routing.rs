//! The status of BGP sessions or a routing table, for a routed group or the Services.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Problem, seconds};
use crate::base::BootTime;
use crate::bgp::{PeerView, State};
use crate::config::{Announcer, Group};
use crate::driver::Routing;
use crate::driver::group::Snapshot;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoutingStatus {
    pub elect: bool,
    /// The routing table's number. Without one, the group uses BGP.
    pub table: Option<u32>,
    pub sessions: Vec<SessionStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionStatus {
    pub peer: String,
    pub port: u16,
    pub remote_as: Option<u32>,
    /// `idle`, `connect`, `open_sent`, `open_confirm` or `established`.
    pub state: String,
    /// Since it last became established, or stopped being so.
    pub for_seconds: f64,
    pub times_established: u64,
    /// `down`, `init` or `up`, for a peer with BFD.
    pub bfd: Option<String>,
    /// Those of the group's VIPs that the router has been sent.
    pub announced: Vec<IpAddr>,
    pub last_error: Option<String>,
    /// In that error the router answered, and would not open the session.
    pub refused: bool,
}

impl SessionStatus {
    pub fn is_established(&self) -> bool {
        self.state == State::Established.name()
    }
}

impl RoutingStatus {
    pub fn new(group: &Group, snapshot: &Snapshot) -> Option<Self> {
        let (settings, routing) = group.routed.as_ref().zip(snapshot.routing.as_ref())?;
        Some(Self {
            elect: settings.elect,
            ..Self::of(Some(&settings.announcer), routing, &group.election.vips, snapshot.now)
        })
    }

    pub fn of(announcer: Option<&Announcer>, routing: &Routing, vips: &[IpAddr], now: BootTime) -> Self {
        let session = |peer: &PeerView| SessionStatus {
            peer: peer.name.clone(),
            port: peer.port,
            remote_as: peer.session.remote_as,
            state: peer.session.state.name().into(),
            for_seconds: seconds(now - peer.session.since),
            times_established: peer.session.times_established,
            bfd: peer.bfd.map(|state| state.name().into()),
            announced: vips.iter().copied().filter(|vip| peer.session.announces(*vip)).collect(),
            last_error: peer.fault(),
            refused: peer.was_refused(),
        };
        Self {
            elect: false,
            table: if let Some(Announcer::Table(table)) = announcer { Some(table.id) } else { None },
            sessions: routing.sessions.iter().map(session).collect(),
        }
    }
}

pub(super) fn problems(routing: &Routing, vips: &[IpAddr]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |kind, message: String| problems.push(Problem::new(kind, message));
    if let Some(trouble) = &routing.error {
        add("kernel_refused", trouble.clone());
    }
    for peer @ PeerView { name, session, bfd_trouble, .. } in &routing.sessions {
        if let Some(fault) = peer.fault().filter(|_| session.state != State::Established) {
            add("bgp_session", format!("no session with {name}: {fault}"));
        }
        for withheld in &session.withheld {
            if let Some(vip) = vips.iter().find(|vip| withheld.concerns(**vip)) {
                add("bgp_family", format!("{vip} cannot be announced to {name}: {withheld}"));
            }
        }
        if let Some(trouble) = bfd_trouble {
            add("bfd", format!("no BFD with {name}: {trouble}"));
        }
    }
    problems
}

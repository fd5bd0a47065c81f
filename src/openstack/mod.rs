//! Prepares an OpenStack cloud for a VIP. The election never waits for anything here.
//!
//! A command calls [`connect`], and then makes one [`Pass`] for what is [`Wanted`]. The daemon's [`Reconciler`] makes
//! one every so often.

mod catalog;
mod cloud;
mod credentials;
mod error;
mod http;
mod keystone;
mod placement;
mod reconciler;
mod report;
mod requirements;
mod resources;

use std::net::IpAddr;

use tokio::task::spawn_blocking;

pub use self::cloud::Cloud;
use self::credentials::{Credentials, Environment};
pub use self::credentials::{SYSTEM_DIRECTORY, none_found};
pub use self::error::Error;
pub use self::placement::Members;
pub use self::reconciler::{CheckError, CloudState, Reconciler};
pub use self::report::{Entry, Pairing, Piece, Report, State};
pub use self::requirements::{Mode, Pass};
use crate::config::{CloudAccess, FloatingSource, Group};

/// What a group needs of the cloud.
#[derive(Clone, Debug)]
pub struct Wanted {
    /// The first is the lead VIP.
    pub vips: Vec<IpAddr>,
    pub members: Members,
    /// It is attached to the first IPv4 VIP.
    pub floating_ip: Option<FloatingSource>,
    /// The group that gets the rule for `peer_port`. With none, the members' groups are only checked.
    pub security_group: Option<String>,
    /// With none, no security group is checked.
    pub peer_port: Option<u16>,
}

impl Wanted {
    pub fn new(group: &Group, members: Members, peer_port: u16) -> Self {
        let settings = group.openstack.as_ref();
        Self {
            vips: group.election.vips.clone(),
            members,
            floating_ip: settings.and_then(|settings| settings.floating_ip.clone()),
            security_group: settings.and_then(|settings| settings.security_group.clone()),
            peer_port: Some(peer_port),
        }
    }
}

/// Logs in. `None` if the settings name no credentials, and there are none in the usual places.
pub async fn connect(access: &CloudAccess) -> Result<Option<Cloud>, Error> {
    match find_credentials(access).await? {
        Some(credentials) => Cloud::log_in(credentials).await.map(Some),
        None => Ok(None),
    }
}

async fn find_credentials(access: &CloudAccess) -> Result<Option<Credentials>, Error> {
    let access = access.clone();
    let found = spawn_blocking(move || Environment::of_this_process().credentials(&access)).await;
    Ok(found.map_err(|error| Error::Unavailable(error.to_string()))??)
}

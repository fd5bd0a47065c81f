//! The parents of the VIP's port: the ports with a pair for it, which are the only ones that OVN will bind it to.
//!
//! Neutron can leave out a port whose pair is written at the same time as the VIP's port or another pair. Its API does
//! not show the list, but any update of the VIP's port rebuilds it, even an empty one.

use serde_json::json;

use super::{Goal, MAX_RETRIES, Pass, State, pause_after};
use crate::openstack::cloud::Call;
use crate::openstack::error::{Error, Refusal};
use crate::openstack::placement::Placement;
use crate::openstack::resources::Port;

/// This is needed even if the pass has changed nothing, as an earlier one may have been cut short.
pub async fn refresh(pass: &mut Pass<'_>, place: &Placement) -> Result<(), Error> {
    let vip = place.vip;
    let Some(id) = pass.report.reservations.get(&vip) else { return Ok(()) };
    let (update, mut retries) = (Call::update::<Port>(id, None, json!({})), 0);
    let Refusal { status, message, .. } = loop {
        match pass.cloud.call(&update).await {
            // Another node's request to create the port may not have reached OVN yet.
            Err(Error::Refused(refusal)) if refusal.status.is_server_error() && retries < MAX_RETRIES => retries += 1,
            Err(Error::Refused(refusal)) => break refusal,
            other => return other.map(drop),
        }
        pause_after(retries).await;
    };
    let text = format!("cannot update the port of {vip}: Neutron answered {status}: {message}");
    let advice = "Under OVN, ask the port's owner to update it in any way, as by setting its name. \
                  That makes sure that OVN knows every node with a pair.";
    pass.record(place, Goal::Reserved, State::Doubtful, text, Some(advice.to_owned()));
    Ok(())
}

//! The parents of the VIP's port: the ports with a pair for it, which are the only ones that OVN will bind it to.
//!
//! Neutron can leave out a port whose pair is written at the same time as the VIP's port or another pair. Its API does
//! not show the list, but any update of the VIP's port rebuilds it, even an empty one.
//!
//! After an update of a port whose VIP is held, Neutron before 29 may not add new parents until the next update. So the
//! port is left alone unless vipd adds this VIP's pairs, in which case each new node updates it again.

use hyper::StatusCode;
use serde_json::json;

use super::{Goal, Pass, State, pair};
use crate::openstack::cloud::Call;
use crate::openstack::error::{Error, Refusal};
use crate::openstack::placement::Placement;
use crate::openstack::resources::Port;

/// This is needed even if the pass has changed nothing, as an earlier one may have been cut short.
pub async fn refresh(pass: &mut Pass<'_>, place: &Placement) -> Result<(), Error> {
    let (vip, tag) = (place.vip, pair::tag(place.vip));
    let Some(id) = pass.report.reservations.get(&vip) else { return Ok(()) };
    let tagged: Vec<Port> = pass.cloud.list(&[("network_id", &place.subnet.network_id), ("tags", &tag)]).await?;
    if !tagged.iter().any(|port| port.tags.contains(&tag)) {
        return Ok(());
    }
    match pass.cloud.call(&Call::update::<Port>(id, None, json!({}))).await {
        Err(Error::Refused(Refusal { status, message, .. })) if is_permanent(status) => {
            let text = format!("cannot update the port of {vip}: Neutron answered {status}: {message}");
            let advice = "Under OVN, ask the port's owner to update it in any way, as by setting its name. \
                          That makes sure that OVN knows every node with a pair.";
            pass.record(place, Goal::Reserved, State::Doubtful, text, Some(advice.to_owned()));
            Ok(())
        }
        outcome => outcome.map(drop),
    }
}

fn is_permanent(status: StatusCode) -> bool {
    matches!(status, StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)
}

//! The WireGuard tunnels' status for people.

use crate::cli::style::{BAD, BOLD, DIM, Fields, GOOD, PLAIN, Styled, WARNING, sections, styled, table};
use crate::status::WireGuardStatus;
use crate::wireguard::{TunnelReport, TunnelState};

pub fn render(WireGuardStatus { tunnels, problems }: &WireGuardStatus) -> String {
    let up = tunnels.iter().filter(|tunnel| tunnel.state == TunnelState::Up).count();
    let headline = styled(format!("WireGuard tunnels that are up on this node: {up} of {}", tunnels.len()), BOLD);
    let mut fields = Fields::default();
    fields.add("problem", problems.iter().map(|problem| styled(&problem.message, BAD)));
    let rows = table(&["TUNNEL", "ADDRESS", "PEER", "STATE"], tunnels.iter().map(row));
    sections([format!("{headline}\n"), fields.render(), rows])
}

fn row(tunnel: &TunnelReport) -> Vec<Styled> {
    let state = match tunnel.state {
        TunnelState::Standby => styled("standby", DIM),
        TunnelState::Connecting => styled("connecting", WARNING),
        TunnelState::Up => styled("up", GOOD),
        TunnelState::Failed => styled("failed", BAD),
    };
    vec![styled(&tunnel.name, PLAIN), styled(tunnel.address, PLAIN), styled(&tunnel.endpoint, PLAIN), state]
}

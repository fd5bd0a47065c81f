//! A group's DHCP lease for people.

use crate::cli::style::{BAD, BOLD, Fields, PLAIN, WARNING, sections, styled};
use crate::status::DhcpStatus;

pub fn render(lease: &DhcpStatus) -> String {
    let headline = styled(lease.summary(), if lease.address.is_some() { BOLD } else { BAD.bold() });
    let mut fields = Fields::default();
    fields.add("host name", [styled(&lease.host_name, PLAIN)]);
    fields.add("client ID", [styled(&lease.client_id, PLAIN)]);
    fields.add("problem", lease.problem.iter().map(|why| styled(why, WARNING)));
    sections([format!("{headline}\n"), fields.render()])
}

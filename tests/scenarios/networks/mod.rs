//! The kinds of links and networks that real nodes have.

mod gateways;
mod links;
mod many_vips;
mod peers;

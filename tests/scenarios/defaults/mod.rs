//! Under default settings, vipd does no harm to the network that it serves.

mod on_kubernetes;
mod one_way;
mod used_addresses;

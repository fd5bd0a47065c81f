//! Runs the elections: gives them what happens on the node, and carries out their actions.

pub mod agreement;
pub mod group;
mod local_sockets;
pub mod services;

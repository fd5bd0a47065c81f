//! The kinds of links and networks that real nodes have.

mod links;
mod many_vips;

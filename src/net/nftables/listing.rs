//! Reads a table back from the kernel. Unlike a commit, this waits for no other program.

use rtnetlink::packet_core::NlasIterator;

use super::{Refusal, Table, message_type};
use crate::net::attributes::Attributes;
use crate::net::netlink::attribute;

/// Differs once a table has been replaced, or one of its rules has.
#[derive(PartialEq, Eq)]
pub struct Fingerprint(Vec<u8>);

impl Table {
    /// `None` if the table does not exist, or cannot be read.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        let mut bytes = Vec::new();
        // Each description includes a handle, which the kernel never gives out twice.
        for kind in [libc::NFT_MSG_GETTABLE, libc::NFT_MSG_GETRULE] {
            self.list(kind, |request| request, |attributes| bytes.extend(attributes)).ok()?;
        }
        (!bytes.is_empty()).then_some(Fingerprint(bytes))
    }

    /// The keys of a set's elements, but for those that have expired.
    pub fn elements(&self, set: &str) -> Result<Vec<Vec<u8>>, Refusal> {
        let [list_set, list_elements, element_key, data_value] = [2, 3, 1, 1];
        let mut keys = Vec::new();
        let read = |attributes: &[u8]| {
            let elements = NlasIterator::new(attribute(attributes, list_elements).unwrap_or_default());
            for element in elements.map_while(Result::ok) {
                let key = attribute(element.value(), element_key).and_then(|key| attribute(key, data_value));
                keys.extend(key.map(<[u8]>::to_vec));
            }
        };
        self.list(libc::NFT_MSG_GETSETELEM, |request| request.text(list_set, set), read)?;
        Ok(keys)
    }

    /// Gives `each` the attributes of every object of this kind that belongs to the table.
    fn list(
        &self,
        kind: i32,
        fill: impl FnOnce(Attributes) -> Attributes,
        mut each: impl FnMut(&[u8]),
    ) -> Result<(), Refusal> {
        const HEADER_LEN: usize = 4;
        self.netlink.dump(message_type(kind), &self.payload(fill), |message| {
            let attributes = message.payload.get(HEADER_LEN..).unwrap_or_default();
            if attribute(attributes, 1).and_then(|name| name.strip_suffix(&[0])) == Some(self.name.as_bytes()) {
                each(attributes);
            }
        })?;
        Ok(())
    }
}

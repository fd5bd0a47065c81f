//! Lets the parts of a process share one value for each key.

use std::sync::{Arc, Mutex, Weak};

use super::lock;

/// A value lives for as long as someone uses it.
pub struct Registry<K, V>(Mutex<Vec<(K, Weak<V>)>>);

impl<K: Clone + PartialEq, V> Registry<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get_or_create(&self, key: &K, create: impl FnOnce() -> V) -> Arc<V> {
        let mut entries = lock(&self.0);
        entries.retain(|(_, value)| value.strong_count() > 0);
        let in_use = entries.iter().find(|(known, _)| known == key).and_then(|(_, value)| value.upgrade());
        in_use.unwrap_or_else(|| {
            let value = Arc::new(create());
            entries.push((key.clone(), Arc::downgrade(&value)));
            value
        })
    }
}

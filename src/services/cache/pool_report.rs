//! What `status` and the metrics show of the pools.

use super::Cache;
use crate::config::Form;
use crate::services::PoolReport;

impl Cache {
    /// One for each range.
    pub(super) fn pool_reports(&self) -> Vec<PoolReport> {
        let ranges = self.pools.list.iter().flat_map(|pool| pool.ranges.iter().map(move |range| (pool, range)));
        let reports = ranges.map(|(pool, range)| PoolReport {
            name: (pool.form != Form::Plain).then(|| pool.name.clone()),
            range: range.to_string(),
            namespace: (!pool.namespaces.is_empty()).then(|| pool.namespaces.join(",")),
            size: range.size(),
            used: self.users.range(range.bounds()).count() as u64,
        });
        reports.collect()
    }
}

//! The annotations that kube-vip acts on and vipd does not. The Service is served all the same, and the log names them.

use crate::kubernetes::Metadata;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IgnoredAnnotation {
    /// vipd shares that Lease with kube-vip, but does not place addresses by it.
    LeaseName,
}

impl IgnoredAnnotation {
    /// kube-vip reads a Lease's name only where each Service has an election of its own.
    pub fn all_in(metadata: &Metadata, has_own_lease: bool) -> Vec<Self> {
        let is_set = |it: &Self| {
            metadata.annotations.get(it.name()).is_some_and(|text| match it {
                Self::LeaseName => has_own_lease && !text.is_empty(),
            })
        };
        [Self::LeaseName].into_iter().filter(is_set).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::LeaseName => "kube-vip.io/leaseName",
        }
    }

    pub fn warn(self, service: &str) {
        let difference = match self {
            Self::LeaseName => "vipd keeps Services on one node only if they share an address",
        };
        tracing::warn!("Service {service} has the annotation {}, but {difference}", self.name());
    }
}

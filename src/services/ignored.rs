//! The annotations that kube-vip acts on and vipd does not. The Service is served all the same, and the log names them.

use crate::kubernetes::Metadata;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IgnoredAnnotation {
    /// vipd shares that Lease with kube-vip, but does not place addresses by it.
    LeaseName,
    MacvlanName,
    ReversePathFilter,
}

impl IgnoredAnnotation {
    /// kube-vip reads a Lease's name only where each Service has an election of its own.
    pub fn all_in(metadata: &Metadata, has_own_lease: bool) -> Vec<Self> {
        let is_set = |it: &Self| {
            metadata.annotations.get(it.name()).is_some_and(|text| match it {
                Self::MacvlanName | Self::ReversePathFilter => !text.is_empty(),
                Self::LeaseName => has_own_lease && !text.is_empty(),
            })
        };
        [Self::LeaseName, Self::MacvlanName, Self::ReversePathFilter].into_iter().filter(is_set).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::MacvlanName => "kube-vip.io/macvlanName",
            Self::ReversePathFilter => "kube-vip.io/rp_filter",
            Self::LeaseName => "kube-vip.io/leaseName",
        }
    }

    pub fn warn(self, service: &str) {
        let difference = match self {
            Self::MacvlanName | Self::ReversePathFilter => {
                "vipd puts a leased address on the Service's link, with no macvlan"
            }
            Self::LeaseName => "vipd keeps Services on one node only if they share an address",
        };
        tracing::warn!("Service {service} has the annotation {}, but {difference}", self.name());
    }
}

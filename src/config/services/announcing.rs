//! How a pool's addresses are announced: its keys `announce` and `bgp`.

use std::net::IpAddr;

use super::fields::Fields;
use crate::config::yaml::Node;
use crate::config::{Advertisement, Advertisements, Attributes, ConfigError, Recipients, parse, routed};

const BGP_KEYS: &[&str] = &["peers", "communities", "local-preference", "med", "prepend"];
const MAX_ADVERTISEMENTS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Announcing {
    /// One node holds the address, and answers ARP or NDP for it.
    pub on_link: bool,
    /// Every eligible node announces a route: by BGP, or in the table of `--route-table`.
    pub routed: bool,
    /// Without them, every router gets the route, with the attributes that the settings give.
    pub advertisements: Option<Advertisements>,
}

impl Announcing {
    pub const ON_LINK: Self = Self { on_link: true, routed: false, advertisements: None };
    pub const ROUTED: Self = Self { on_link: false, routed: true, advertisements: None };

    /// `None` if the pool leaves it to the settings.
    pub(super) fn read(pool: &Fields) -> Result<Option<Self>, ConfigError> {
        let entries = pool.items("bgp");
        if let Some(extra) = entries.get(MAX_ADVERTISEMENTS) {
            return Err(pool
                .error(extra, format!("bgp has {} entries", entries.len()))
                .note(format!("The most is {MAX_ADVERTISEMENTS}. One entry can name several peers.")));
        }
        let advertisements: Vec<_> = entries.iter().map(advertisement).collect::<Result<_, _>>()?;
        let advertisements = (!advertisements.is_empty()).then(|| advertisements.into());
        let way = pool.optional("announce", |text| match &*text.to_ascii_lowercase() {
            "link" | "none" if advertisements.is_some() => {
                Err("The pool has `bgp`. Write both, or remove that.".into())
            }
            "link" => Ok(Self::ON_LINK),
            "bgp" => Ok(Self::ROUTED),
            "both" => Ok(Self { on_link: true, ..Self::ROUTED }),
            "none" => Ok(Self::default()),
            _ => Err("Choose one of: link, bgp, both, none.".into()),
        })?;
        Ok(way.or(advertisements.is_some().then_some(Self::ROUTED)).map(|way| Self { advertisements, ..way }))
    }

    /// The routers that it names.
    pub(super) fn peers(&self) -> impl Iterator<Item = &String> {
        self.advertisements.iter().flat_map(|all| all.iter()).flat_map(|it| match &it.recipients {
            Recipients::Named(names) => &names[..],
            Recipients::All | Recipients::Configured => &[],
        })
    }
}

fn advertisement(node: &Node) -> Result<Advertisement, ConfigError> {
    let fields = Fields::of(node, "bgp", BGP_KEYS)?;
    let peer = |text: &str| text.parse::<IpAddr>().map(|it| it.to_string()).or_else(|_| parse::word(253)(text));
    let peers = fields.list("peers", peer)?;
    let mut attributes = Attributes {
        local_preference: fields.optional("local-preference", parse::number(0..=u32::MAX))?,
        med: fields.optional("med", parse::number(0..=u32::MAX))?,
        prepend: fields.optional("prepend", parse::number(0..=Attributes::MAX_PREPEND))?.unwrap_or(0),
        ..Attributes::default()
    };
    routed::set_communities(&mut attributes, fields.list("communities", routed::community)?)
        .map_err(|why| fields.error(node, "it has too many communities").note(why))?;
    let recipients = if peers.is_empty() { Recipients::All } else { Recipients::Named(peers) };
    Ok(Advertisement { recipients, attributes: attributes.into() })
}

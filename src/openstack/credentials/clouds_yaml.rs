//! `clouds.yaml`, with `secure.yaml` over it and a profile from `clouds-public.yaml` under it.

use std::path::Path;

use super::Environment;
use super::options::Options;
use crate::config::yaml::{self, Node, Value};
use crate::config::{ConfigError, quoted};

pub fn read(file: &Path, cloud: Option<&str>, environment: &Environment) -> Result<Options, ConfigError> {
    let mut clouds = entries(file, "clouds")?;
    let name = choose(file, cloud, &clouds)?;
    if let Some(secure) = environment.find("OS_CLIENT_SECURE_FILE", "secure", Some(file)) {
        clouds.extend(entries(&secure, "clouds")?);
    }
    let mut layers: Vec<Node> = named(clouds, &name).collect();
    if let Some(profile) = layers.iter().find_map(|layer| layer.text("profile")).map(str::to_owned)
        && let Some(vendors) = environment.find("OS_CLIENT_VENDOR_FILE", "clouds-public", Some(file))
    {
        layers.splice(..0, named(entries(&vendors, "public-clouds")?, &profile));
    }

    let mut options = Options::new(format!("the cloud {} of {}", quoted(&name), file.display()), Some(file));
    layers.iter().for_each(|layer| apply(layer, &mut options));
    if let Some(region) = environment.variable("OS_REGION_NAME") {
        options.set("region_name", region);
    }
    apply_region(&layers, &mut options);
    // The file that Horizon gives out has no password.
    if let (None, Some(password)) = (options.get("password"), environment.variable("OS_PASSWORD")) {
        options.set("password", password);
    }
    Ok(options)
}

fn entries(file: &Path, under: &str) -> Result<Vec<(String, Node)>, ConfigError> {
    Ok(yaml::load(file)?.iter().filter_map(|document| document.at(under)).flat_map(pairs).cloned().collect())
}

fn named(entries: Vec<(String, Node)>, wanted: &str) -> impl Iterator<Item = Node> {
    entries.into_iter().filter(move |(name, _)| name == wanted).map(|(_, node)| node)
}

fn pairs(node: &Node) -> &[(String, Node)] {
    if let Value::Map(pairs) = &node.value { pairs } else { &[] }
}

fn choose(file: &Path, wanted: Option<&str>, clouds: &[(String, Node)]) -> Result<String, ConfigError> {
    let names = || clouds.iter().map(|(name, _)| quoted(name)).take(20).collect::<Vec<_>>().join(", ");
    let file = file.display();
    match (wanted, clouds) {
        (_, []) => Err(ConfigError::new(format!("{file} holds no OpenStack credentials"))
            .note("A clouds.yaml has entries under `clouds:`, and a cloud.conf has a [Global] section.")),
        (Some(wanted), _) if clouds.iter().any(|(name, _)| name == wanted) => Ok(wanted.to_owned()),
        (Some(wanted), _) => {
            Err(ConfigError::new(format!("{file} has no cloud {}", quoted(wanted)))
                .note(format!("It has {}.", names())))
        }
        (None, [(only, _)]) => Ok(only.clone()),
        (None, _) => Err(ConfigError::new(format!("{file} has several clouds: {}", names()))
            .note("Choose one with --openstack-cloud NAME or OS_CLOUD.")),
    }
}

fn apply(cloud: &Node, options: &mut Options) {
    for (name, node) in pairs(cloud).iter().chain(cloud.at("auth").into_iter().flat_map(pairs)) {
        options.set(name, node.as_text().unwrap_or_default());
    }
}

/// The first of `regions` is the default, and each may have `values` of its own.
fn apply_region(layers: &[Node], options: &mut Options) {
    let Some(regions) = layers.iter().map(|layer| layer.list("regions")).rfind(|list| !list.is_empty()) else { return };
    for region in regions {
        let Some(name) = region.as_text().or(region.text("name")) else { continue };
        if options.get("region_name").is_none_or(|chosen| chosen == name) {
            options.set("region_name", name);
            region.at("values").into_iter().for_each(|values| apply(values, options));
        }
    }
}

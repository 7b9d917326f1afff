//! Clusters, by preset name or from a TOML file.

use std::path::Path;

use serde_json::{Map, Value};
use shardwright_topology::{
    Bandwidth, Bytes, Cluster, Device, FlopRate, HardwareError, HostLink, HostLinkSettings, Levels,
    Link, Machine, Preset, Seconds, Wiring,
};

use crate::Error;
use crate::input::{CONFIG_LIMIT, Fields, parse_toml, read_text, unknown_name};

/// A cluster as a user names it.
///
/// ```
/// use shardwright_config_io::ClusterConfig;
///
/// let text = "base = 'h100-sxm'\n[[level]]\nsize = 4\n[[level]]\ngb_per_s = 12.5";
/// let config = ClusterConfig::parse(text, "lab.toml")?;
/// assert_eq!(config.cluster().machine().levels().per_server(), Some(4));
/// # Ok::<(), shardwright_config_io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    name: String,
    cluster: Cluster,
    preset: Option<&'static Preset>,
    /// The keys of its file, which a saved layout carries along.
    file: Option<Map<String, Value>>,
}

/// How a file spells a cluster makes no difference.
impl PartialEq for ClusterConfig {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.cluster, self.preset) == (&other.name, other.cluster, other.preset)
    }
}

impl ClusterConfig {
    /// The preset of this name, or else the cluster file at this path.
    ///
    /// # Errors
    /// If it is neither, or the file is unsound.
    pub fn load(name_or_path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = name_or_path.as_ref();
        let name = path.display().to_string();
        let named_like_a_file = path.extension().is_some() || path.components().count() > 1;
        match Self::of_preset(&name) {
            Ok(config) => Ok(config),
            Err(_) if named_like_a_file || path.is_file() => {
                Self::parse(&read_text(path, CONFIG_LIMIT)?, &name)
            }
            Err(problem) => Err(Error::invalid("not a preset or a file", problem)),
        }
    }

    pub(crate) fn of_preset(name: &str) -> Result<Self, String> {
        let preset = preset(name)?;
        Ok(Self {
            name: name.to_owned(),
            cluster: preset.cluster(),
            preset: Some(preset),
            file: None,
        })
    }

    /// The preset's name, or the keys of the file.
    pub(crate) fn to_value(&self) -> Value {
        let Some(mut keys) = self.file.clone() else {
            return self.name.clone().into();
        };
        keys.insert("name".to_owned(), self.name.clone().into());
        keys.into()
    }

    /// Reads the text of a cluster file. Errors name `place`.
    ///
    /// # Errors
    /// If a key is unknown or missing, or a figure is out of range.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_toml(text, place)?;
        Self::from_fields(&Fields::new(&value, place)?, place)
    }

    pub(crate) fn from_fields(file: &Fields, place: &str) -> Result<Self, Error> {
        file.only(&["name", "base", "devices", "device", "level", "host_link"])?;
        let preset = file
            .text("base")?
            .map(preset)
            .transpose()
            .map_err(|problem| file.error(problem))?;
        let base = preset.map(Preset::cluster);
        let device = match (file.object("device")?, base) {
            (Some(fields), _) => device(&fields, base.as_ref().map(Cluster::device))?,
            (None, Some(base)) => *base.device(),
            (None, None) => return Err(file.error("give a [device] table, or a preset as base")),
        };
        let mut cluster = Cluster::new(machine(file, base.as_ref().map(Cluster::machine))?, device);
        if let Some(devices) = file.count("devices")? {
            cluster = cluster
                .or_devices(devices)
                .map_err(|error| file.error(error))?;
        }
        Ok(Self {
            name: file.text("name")?.unwrap_or(place).to_owned(),
            cluster,
            preset,
            file: Some(file.entries().clone()),
        })
    }

    /// The preset's name, the file's `name`, or its path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The hardware.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The preset that it is, or that its file starts from.
    pub fn preset(&self) -> Option<&'static Preset> {
        self.preset
    }
}

pub(crate) fn preset(name: &str) -> Result<&'static Preset, String> {
    Preset::named(&name.trim().to_lowercase()).map_err(|_| {
        let known: Vec<_> = Preset::all().iter().map(Preset::name).collect();
        unknown_name("cluster", name, &known)
    })
}

/// A number turned into a checked quantity.
fn figure<T>(
    fields: &Fields,
    key: &str,
    make: impl Fn(f64) -> Result<T, HardwareError>,
) -> Result<Option<T>, Error> {
    fields
        .number(key)?
        .map(make)
        .transpose()
        .map_err(|error| fields.error(format!("{key}: {error}")))
}

fn figure_or<T>(
    fields: &Fields,
    key: &str,
    make: impl Fn(f64) -> Result<T, HardwareError>,
    base: Option<T>,
) -> Result<T, Error> {
    fields.required(key, |fields, key| Ok(figure(fields, key, make)?.or(base)))
}

fn device(fields: &Fields, base: Option<&Device>) -> Result<Device, Error> {
    fields.only(&[
        "memory",
        "memory_gb_per_s",
        "tflops",
        "fp8_tflops",
        "matmul_efficiency",
    ])?;
    let memory = fields.required("memory", |f, key| {
        Ok(f.size(key)?.map(Bytes).or(base.map(Device::memory)))
    })?;
    if memory < Bytes(1 << 20) {
        return Err(fields.error(format!(
            "memory is only {memory}; give it a unit, as in \"80GiB\""
        )));
    }
    let bandwidth = figure_or(
        fields,
        "memory_gb_per_s",
        Bandwidth::from_gb_per_s,
        base.map(Device::memory_bandwidth),
    )?;
    let peak = figure_or(
        fields,
        "tflops",
        FlopRate::from_tflops,
        base.map(Device::peak),
    )?;
    let mut device = Device::new(memory, bandwidth, peak).map_err(|error| fields.error(error))?;
    if let Some(fp8) =
        figure(fields, "fp8_tflops", FlopRate::from_tflops)?.or(base.and_then(Device::peak_fp8))
    {
        device = device.with_fp8(fp8);
    }
    let efficiency = fields
        .number("matmul_efficiency")?
        .unwrap_or(base.unwrap_or(&device).matmul_efficiency());
    device
        .with_matmul_efficiency(efficiency)
        .map_err(|error| fields.error(error))
}

fn link(fields: &Fields, level: usize, base: Option<&Link>) -> Result<Link, Error> {
    let (usual_latency, usual_efficiency) = if level == 0 { (2e-6, 0.7) } else { (5e-6, 0.9) };
    let bandwidth = figure_or(
        fields,
        "gb_per_s",
        Bandwidth::from_gb_per_s,
        base.map(Link::bandwidth),
    )?;
    let latency = fields
        .number("latency_us")?
        .map(|us| Seconds(us / 1e6))
        .or(base.map(Link::latency));
    let efficiency = fields.number("efficiency")?.or(base.map(Link::efficiency));
    let wiring = fields.choice(
        "wiring",
        &[
            ("switched", Wiring::Switched),
            ("full-mesh", Wiring::FullMesh),
        ],
    )?;
    Link::new(bandwidth, latency.unwrap_or(Seconds(usual_latency)))
        .and_then(|link| link.with_efficiency(efficiency.unwrap_or(usual_efficiency)))
        .map(|link| link.with_wiring(wiring.or(base.map(Link::wiring)).unwrap_or_default()))
        .map_err(|error| fields.error(error))
}

/// Each `[[level]]` amends the base's level in the same position, or adds one.
fn machine(file: &Fields, base: Option<&Machine>) -> Result<Machine, Error> {
    let mut bounds: Vec<_> = base
        .iter()
        .flat_map(|base| base.levels().bounds())
        .collect();
    let mut links = base.map_or(&[][..], Machine::links).to_vec();
    for (level, fields) in file
        .objects("level")?
        .unwrap_or_default()
        .iter()
        .enumerate()
    {
        fields.only(&["size", "gb_per_s", "latency_us", "efficiency", "wiring"])?;
        let link = link(fields, level, links.get(level))?;
        if level == links.len() {
            links.push(link);
            bounds.push(None);
        }
        links[level] = link;
        bounds[level] = fields.count("size")?.or(bounds[level]);
    }
    if links.is_empty() {
        return Err(file.error(
            "give a [[level]] table for the server and one for the network, or a preset as base",
        ));
    }
    let levels = Levels::new(&bounds).map_err(|error| file.error(error))?;
    let machine = Machine::new(levels, &links).map_err(|error| file.error(error))?;
    let inherited = base.and_then(Machine::host_link).copied();
    let host = file
        .object("host_link")?
        .map(|fields| host_link(&fields, inherited))
        .transpose()?;
    Ok(host
        .or(inherited)
        .map_or(machine, |link| machine.with_host_link(link)))
}

fn host_link(fields: &Fields, base: Option<HostLink>) -> Result<HostLink, Error> {
    fields.only(&[
        "gib_per_s",
        "sustained_tflops",
        "overlap",
        "copy_cost_ms_per_gib",
    ])?;
    let mut settings = HostLinkSettings::default();
    settings.gib_per_s = fields.number("gib_per_s")?;
    settings.sustained_tflops = fields.number("sustained_tflops")?;
    settings.overlap = fields.number("overlap")?;
    settings.copy_cost_ms_per_gib = fields.number("copy_cost_ms_per_gib")?;
    base.map_or_else(|| HostLink::new(settings), |base| base.with(settings))
        .map_err(|error| fields.error(error))
}

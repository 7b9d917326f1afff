//! Clusters, by preset name or from a TOML file.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use shardwright_topology::{
    Bandwidth, Bytes, Cluster, Device, FlopRate, HardwareError, HostLink, HostLinkSettings, Levels,
    Link, Machine, Maker, Preset, Seconds, Wiring,
};

use crate::Error;
use crate::input::{CONFIG_LIMIT, parse_toml, read_text, unknown_name};
use crate::keys::read_file;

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
    file: Option<Value>,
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
        keys["name"] = self.name.clone().into();
        keys
    }

    /// Reads what [`to_value`](Self::to_value) wrote in the file called `place`.
    pub(crate) fn from_name_or_keys(value: &Value, place: &str) -> Result<Self, Error> {
        match value {
            Value::String(name) => {
                Self::of_preset(name).map_err(|problem| Error::invalid(place, problem))
            }
            keys => Self::from_keys(keys.clone(), place),
        }
    }

    /// Reads the text of a cluster file. Errors name `place`.
    ///
    /// # Errors
    /// If a key is unknown or missing, or a figure is out of range.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        Self::from_keys(parse_toml(text, place)?, place)
    }

    fn from_keys(keys: Value, place: &str) -> Result<Self, Error> {
        let file: ClusterFile = read_file(&keys, place)?;
        let preset = file.base.as_deref().map(preset).transpose();
        let preset = preset.map_err(|problem| Error::invalid(place, problem))?;
        let cluster = file.cluster(preset.map(Preset::cluster).as_ref());
        Ok(Self {
            cluster: cluster.map_err(|problem| Error::invalid(place, problem))?,
            name: file.name.unwrap_or_else(|| place.to_owned()),
            preset,
            file: Some(keys),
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

/// What is wrong with a file, before it is given the file's name.
type Problem = Box<dyn std::error::Error>;

#[derive(Deserialize)]
struct ClusterFile {
    name: Option<String>,
    base: Option<String>,
    devices: Option<u32>,
    device: Option<DeviceKeys>,
    #[serde(default)]
    level: Vec<LevelKeys>,
    host_link: Option<HostLinkKeys>,
}

#[derive(Deserialize)]
struct HostLinkKeys {
    gib_per_s: Option<f64>,
    sustained_tflops: Option<f64>,
    overlap: Option<f64>,
    copy_cost_ms_per_gib: Option<f64>,
}

#[derive(Deserialize)]
struct DeviceKeys {
    memory: Option<u64>,
    memory_gb_per_s: Option<f64>,
    tflops: Option<f64>,
    fp8_tflops: Option<f64>,
    fp4_tflops: Option<f64>,
    int8_tflops: Option<f64>,
    maker: Option<Maker>,
    matmul_efficiency: Option<f64>,
}

#[derive(Deserialize)]
struct LevelKeys {
    size: Option<u32>,
    gb_per_s: Option<f64>,
    latency_us: Option<f64>,
    efficiency: Option<f64>,
    wiring: Option<Wiring>,
}

/// The figure that a key gives, or else the base's.
fn figure<T>(
    key: &str,
    given: Option<Result<T, HardwareError>>,
    base: Option<T>,
) -> Result<T, String> {
    let given = given
        .transpose()
        .map_err(|error| format!("{key}: {error}"))?;
    given.or(base).ok_or_else(|| format!("{key} is missing"))
}

impl ClusterFile {
    fn cluster(&self, base: Option<&Cluster>) -> Result<Cluster, Problem> {
        let device = match (&self.device, base.map(Cluster::device)) {
            (Some(keys), base) => keys
                .device(base)
                .map_err(|problem| format!("in device, {problem}"))?,
            (None, Some(base)) => *base,
            (None, None) => return Err("give a [device] table, or a preset as base".into()),
        };
        let cluster = Cluster::new(self.machine(base.map(Cluster::machine))?, device);
        Ok(self
            .devices
            .map_or(Ok(cluster), |devices| cluster.or_devices(devices))?)
    }

    /// Each `[[level]]` amends the base's level in the same position, or adds one.
    fn machine(&self, base: Option<&Machine>) -> Result<Machine, Problem> {
        let mut bounds = Vec::from_iter(base.iter().flat_map(|base| base.levels().bounds()));
        let mut links = base.map_or(&[][..], Machine::links).to_vec();
        for (level, keys) in self.level.iter().enumerate() {
            let link = keys.link(level, links.get(level));
            let link = link.map_err(|problem| format!("in level[{level}], {problem}"))?;
            if level == links.len() {
                links.push(link);
                bounds.push(None);
            }
            links[level] = link;
            bounds[level] = keys.size.or(bounds[level]);
        }
        if links.is_empty() {
            return Err("give a [[level]] table for the server and one for the network, or a preset as base".into());
        }
        let machine = Machine::new(Levels::new(&bounds)?, &links)?;
        let host_link = match (
            base.and_then(Machine::host_link),
            self.host_link.as_ref().map(HostLinkKeys::settings),
        ) {
            (Some(base), settings) => base.with(settings.unwrap_or_default()),
            (None, Some(settings)) => HostLink::new(settings),
            (None, None) => return Ok(machine),
        };
        Ok(machine.with_host_link(host_link.map_err(|error| format!("in host_link, {error}"))?))
    }
}

impl DeviceKeys {
    fn device(&self, base: Option<&Device>) -> Result<Device, Problem> {
        let memory = figure(
            "memory",
            self.memory.map(Bytes).map(Ok),
            base.map(Device::memory),
        )?;
        if memory < Bytes(1 << 20) {
            return Err(format!("memory is only {memory}; give it a unit, as in \"80GiB\"").into());
        }
        let bandwidth = self.memory_gb_per_s.map(Bandwidth::from_gb_per_s);
        let bandwidth = figure(
            "memory_gb_per_s",
            bandwidth,
            base.map(Device::memory_bandwidth),
        )?;
        let peak = figure(
            "tflops",
            self.tflops.map(FlopRate::from_tflops),
            base.map(Device::peak),
        )?;
        let mut device = Device::new(memory, bandwidth, peak)?;
        let narrow = |key, given: Option<f64>, of_base: fn(&Device) -> Option<FlopRate>| {
            let base = base.and_then(of_base);
            let is_known = given.is_some() || base.is_some();
            is_known
                .then(|| figure(key, given.map(FlopRate::from_tflops), base))
                .transpose()
        };
        if let Some(rate) = narrow("fp8_tflops", self.fp8_tflops, Device::peak_fp8)? {
            device = device.with_fp8(rate);
        }
        if let Some(rate) = narrow("fp4_tflops", self.fp4_tflops, Device::peak_fp4)? {
            device = device.with_fp4(rate);
        }
        if let Some(rate) = narrow("int8_tflops", self.int8_tflops, Device::peak_int8)? {
            device = device.with_int8(rate);
        }
        device = device.with_maker(self.maker.or(base.map(Device::maker)).unwrap_or_default());
        let usual_efficiency = base.unwrap_or(&device).matmul_efficiency();
        Ok(device.with_matmul_efficiency(self.matmul_efficiency.unwrap_or(usual_efficiency))?)
    }
}

impl LevelKeys {
    fn link(&self, level: usize, base: Option<&Link>) -> Result<Link, Problem> {
        let (usual_latency, usual_efficiency) = if level == 0 { (2e-6, 0.7) } else { (5e-6, 0.9) };
        let bandwidth = self.gb_per_s.map(Bandwidth::from_gb_per_s);
        let bandwidth = figure("gb_per_s", bandwidth, base.map(Link::bandwidth))?;
        let latency = self
            .latency_us
            .map(|us| Seconds(us / 1e6))
            .or(base.map(Link::latency));
        let efficiency = self.efficiency.or(base.map(Link::efficiency));
        let link = Link::new(bandwidth, latency.unwrap_or(Seconds(usual_latency)))?;
        let link = link.with_wiring(self.wiring.or(base.map(Link::wiring)).unwrap_or_default());
        Ok(link.with_efficiency(efficiency.unwrap_or(usual_efficiency))?)
    }
}

impl HostLinkKeys {
    fn settings(&self) -> HostLinkSettings {
        let mut settings = HostLinkSettings::default();
        settings.gib_per_s = self.gib_per_s;
        settings.sustained_tflops = self.sustained_tflops;
        settings.overlap = self.overlap;
        settings.copy_cost_ms_per_gib = self.copy_cost_ms_per_gib;
        settings
    }
}

//! What a tensor's name says, read in whole dot-separated components.

/// Components that PyTorch's wrappers put into names.
const WRAPPERS: [&str; 3] = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];
/// Optimizer state with the shape of its parameter.
const MOMENTS: [&str; 8] = [
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "master_weight",
    "master_param",
    "fp32_param",
    "main_param",
];
const ACTIVATION_SCALES: [&str; 5] = [
    "input_scale",
    "activation_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
];
const PACKED: [&str; 5] = [
    "qweight",
    "qzeros",
    "g_idx",
    "weight_packed",
    "weight_g_idx",
];

/// How a tensor relates to the parameter in its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role<'a> {
    /// The parameter, or optimizer state of its shape.
    Parameter,
    /// One number about the parameter or its module, such as Adam's step.
    Number,
    /// The quantisation scales of the tensor with this name.
    Scales(&'a str),
    /// Part of a packed integer format.
    Packed,
}

pub(crate) struct Name<'a> {
    /// Of the parameter.
    components: Vec<&'a str>,
    pub role: Role<'a>,
}

impl<'a> Name<'a> {
    pub fn new(name: &'a str) -> Self {
        let (owner, last) = name.rsplit_once('.').unwrap_or(("", name));
        let scaled = name.strip_suffix("_scale_inv").or_else(|| {
            name.strip_suffix("_scale")
                .filter(|_| last == "weight_scale")
        });
        let (parameter, role) = match scaled {
            Some(weight) => (weight, Role::Scales(weight)),
            None if MOMENTS.contains(&last) => (owner, Role::Parameter),
            None if last == "step" || ACTIVATION_SCALES.contains(&last) => (owner, Role::Number),
            None if PACKED.contains(&last) => (owner, Role::Packed),
            None => (name, Role::Parameter),
        };
        Self {
            components: parameter
                .split('.')
                .filter(|part| !WRAPPERS.contains(part))
                .collect(),
            role,
        }
    }

    pub fn parameter(&self) -> &[&'a str] {
        &self.components
    }

    /// The parameter's name without a final `weight` or `bias`.
    pub fn module(&self) -> &[&'a str] {
        match &self.components[..] {
            [module @ .., "weight" | "bias"] => module,
            all => all,
        }
    }

    pub fn ends_with(&self, component: &str) -> bool {
        self.components.last() == Some(&component)
    }

    fn number_after(&self, markers: &[&str]) -> Option<u32> {
        self.components
            .windows(2)
            .filter(|pair| markers.contains(&pair[0]))
            .find_map(|pair| pair[1].parse().ok())
    }

    pub fn layer(&self) -> Option<u32> {
        self.number_after(&["layers", "h", "blocks"])
    }

    pub fn expert(&self) -> Option<u32> {
        self.number_after(&["experts"])
    }

    pub fn mentions_experts(&self) -> bool {
        self.components.contains(&"experts")
    }
}

/// The last components of a name. `*` is any one, a leading `^` ties it to the start of the name,
/// and a final `**` lets anything follow.
#[derive(Clone, Debug)]
pub(super) struct Pattern {
    components: Vec<String>,
    from_start: bool,
    open_ended: bool,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let (from_start, rest) = text
            .strip_prefix('^')
            .map_or((false, text), |rest| (true, rest));
        let (open_ended, rest) = rest
            .strip_suffix(".**")
            .map_or((false, rest), |rest| (true, rest));
        if rest.split('.').any(|part| {
            part.is_empty() || (part != "*" && part.contains(['*', '\\', '$', '^', '|']))
        }) {
            return Err(format!(
                "match {text:?} must be whole name components, such as \"experts.*.w1\" or \"vision.**\""
            ));
        }
        Ok(Self {
            components: rest.split('.').map(String::from).collect(),
            from_start,
            open_ended,
        })
    }

    pub fn matches(&self, name: &[&str]) -> bool {
        let Some(last_start) = name.len().checked_sub(self.components.len()) else {
            return false;
        };
        let mut starts = if self.open_ended { 0 } else { last_start }..=if self.from_start {
            0
        } else {
            last_start
        };
        starts.any(|start| {
            self.components
                .iter()
                .zip(&name[start..])
                .all(|(wanted, found)| wanted == found || wanted == "*")
        })
    }
}

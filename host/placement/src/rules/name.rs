//! What a tensor's name says, read in whole dot-separated components.

/// Components that PyTorch's wrappers put into names.
const WRAPPERS: [&str; 3] = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];
const LAYER_LISTS: [&str; 3] = ["layers", "h", "blocks"];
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

/// What quantisers store as one number beside a layer.
const NOTES: [&str; 9] = [
    "input_offset",
    "input_zero_point",
    "input_global_scale",
    "weight_scale_2",
    "weight_global_scale",
    "q_scale",
    "k_zero_point",
    "v_zero_point",
    "prob_scale",
];
/// Vectors with an element for each output of a layer.
const PER_OUTPUT: [&str; 4] = [
    "deq_scale",
    "quant_bias",
    "kv_cache_scale",
    "kv_cache_offset",
];
const ADAPTER_PARTS: [(&str, Role<'static>); 5] = [
    ("lora_A", Role::Adapter(Side::Inputs)),
    ("lora_B", Role::Adapter(Side::Outputs)),
    ("lora_embedding_A", Role::Adapter(Side::Tokens)),
    ("lora_embedding_B", Role::Copied),
    ("lora_magnitude_vector", Role::PerOutput),
];

/// The side of a layer that one matrix of a low-rank adapter faces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// `[rank, in]`.
    Inputs,
    /// `[out, rank]`.
    Outputs,
    /// `[rank, vocabulary]`.
    Tokens,
}

/// How a tensor relates to the parameter in its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role<'a> {
    /// The parameter, or optimizer state of its shape.
    Parameter,
    /// One number about the parameter or its module, such as Adam's step.
    Number,
    /// The quantisation scales of the tensor with this name.
    Scales(&'a str),
    /// One of the tensors that AWQ or GPTQ makes of a layer's weight.
    Packed,
    /// A vector that is cut as the layer's bias would be.
    PerOutput,
    /// One matrix of a low-rank adapter on the layer.
    Adapter(Side),
    /// Something that no cut of the layer touches.
    Copied,
}

pub(crate) struct Name<'a> {
    /// Of the parameter.
    components: Vec<&'a str>,
    pub role: Role<'a>,
    pub is_optimizer_state: bool,
}

impl<'a> Name<'a> {
    pub fn new(name: &'a str) -> Self {
        let (owner, last) = name.rsplit_once('.').unwrap_or(("", name));
        let scaled = match last {
            "weight_scale" => name.strip_suffix("_scale"),
            _ => name.strip_suffix("_scale_inv"),
        };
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
            is_optimizer_state: last == "step" || MOMENTS.contains(&last),
        }
    }

    /// If an adapter or a quantiser attached this tensor to a layer: the name of that layer's own
    /// parameter, with the tensor's role. `text` is what this name was made from.
    pub fn attached(&self, text: &'a str) -> Option<Self> {
        let mut parts = self.components.clone();
        if parts.starts_with(&["base_model", "model"]) {
            parts.drain(..2);
        }
        // In a live model, the adapter's own name follows.
        if let Some(at) = parts.iter().position(|&part| part == "modules_to_save") {
            parts.drain(at..parts.len() - 1);
        }
        parts.retain(|part| !["base_layer", "original_module"].contains(part));

        let (owner, last) = text.rsplit_once('.')?;
        let adapter = parts.iter().enumerate().find_map(|(at, part)| {
            let known = ADAPTER_PARTS.iter().find(|known| known.0 == *part)?;
            Some((at, known.1))
        });
        let before_last = parts.len().saturating_sub(1);
        let attachment = match (adapter, last) {
            (Some((at, _)), _) if self.role == Role::Number => Some((at, Role::Number)),
            (Some((at, _)), _) if self.ends_with("bias") => Some((at, Role::PerOutput)),
            (Some(found), _) => Some(found),
            (None, "weight_packed") => Some((parts.len(), Role::Parameter)),
            (None, "weight_offset" | "weight_zero_point") => {
                let weight = &text[..owner.len() + ".weight".len()];
                Some((before_last, Role::Scales(weight)))
            }
            (None, "scales") => Some((before_last, Role::Packed)),
            (None, "weight_shape") => Some((before_last, Role::Copied)),
            (None, _) if NOTES.contains(&last) => Some((before_last, Role::Number)),
            (None, _) if PER_OUTPUT.contains(&last) => Some((before_last, Role::PerOutput)),
            (None, _) => None,
        };
        if let Some((module_len, _)) = attachment {
            parts.truncate(module_len);
            parts.push("weight");
        }
        (parts != self.components).then_some(Self {
            components: parts,
            role: attachment.map_or(self.role, |(_, role)| role),
            is_optimizer_state: self.is_optimizer_state,
        })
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

    /// The place of the first marker that a number follows, and that number.
    fn number_after(&self, markers: &[&str]) -> Option<(usize, u32)> {
        let pairs = self.components.windows(2).enumerate();
        let mut marked = pairs.filter(|(_, pair)| markers.contains(&pair[0]));
        marked.find_map(|(at, pair)| Some((at, pair[1].parse().ok()?)))
    }

    pub fn layer(&self) -> Option<u32> {
        Some(self.number_after(&LAYER_LISTS)?.1)
    }

    /// The module that holds its list of layers, or else its own module; empty at the top level.
    pub fn owner(&self) -> &'a str {
        let own = self.module().len().saturating_sub(1);
        let at = self.number_after(&LAYER_LISTS).map_or(own, |(at, _)| at);
        self.components[..at].last().copied().unwrap_or_default()
    }

    pub fn expert(&self) -> Option<u32> {
        Some(self.number_after(&["experts"])?.1)
    }

    /// The last `len` components of its module, as a pattern that matches any layer or expert.
    pub fn pattern(&self, len: usize) -> String {
        let module = self.module();
        let ending = module[module.len().saturating_sub(len)..].iter();
        let starred = ending.map(|&part| part.parse::<u32>().map_or(part, |_| "*"));
        Vec::from_iter(starred).join(".")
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
        let rest = text.strip_prefix('^').unwrap_or(text);
        let components = rest.strip_suffix(".**").unwrap_or(rest).split('.');
        let is_partial = |part: &str| part != "*" && part.contains(['*', '\\', '$', '^', '|']);
        if components
            .clone()
            .any(|part| part.is_empty() || is_partial(part))
        {
            return Err(format!(
                "match {text:?} must be whole name components, such as \"experts.*.w1\" or \"vision.**\""
            ));
        }
        Ok(Self {
            components: components.map(String::from).collect(),
            from_start: text.starts_with('^'),
            open_ended: rest.ends_with(".**"),
        })
    }

    pub fn matches(&self, name: &[&str]) -> bool {
        let Some(last_start) = name.len().checked_sub(self.components.len()) else {
            return false;
        };
        let first = if self.open_ended { 0 } else { last_start };
        let last = if self.from_start { 0 } else { last_start };
        (first..=last).any(|start| {
            let mut pairs = self.components.iter().zip(&name[start..]);
            pairs.all(|(wanted, found)| wanted == found || wanted == "*")
        })
    }
}

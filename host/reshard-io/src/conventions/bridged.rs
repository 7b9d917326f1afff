//! A run of Megatron whose model was saved in Hugging Face's files, as verl does by default.

use super::{Filter, Selection, Training, megatron, nested, refuse, torch_dist};
use crate::error::{Error, Result};
use crate::megatron::COMMON_ENTRY;
use crate::optimizer::STATE_PREFIX;
use crate::view::Views;
use crate::{Checkpoint, Format};

impl Checkpoint {
    /// For such a run: the same with Megatron's names for the model, by which the optimizer's state is found.
    pub(crate) fn with_optimizers_names(&self, selection: &Selection) -> Result<Option<Self>> {
        let filter = Filter::new(selection)?;
        let mut models = nested::models(self.names()).into_iter();
        let is_bridged = models
            .next()
            .is_some_and(|(_, names)| names == super::Names::HuggingFace)
            && self.entries().any(|name| name == COMMON_ENTRY)
            && self.names().any(nested::is_optimizer_state);
        if !is_bridged || filter.skips(STATE_PREFIX) {
            return Ok(None);
        }
        let mut training = Training::of(self, &filter, false)?;
        training.convert_to_hf()?;
        let config = training.config.as_ref().expect("checked just now");
        let mut faults = Vec::new();
        let whole = megatron::from_hf(std::mem::take(&mut training.weights), config, &mut faults);
        let mut views = whole.map_err(Error::of_optimizer)?;
        refuse(self, "Megatron's model does not fit these tensors", &faults)
            .map_err(Error::of_optimizer)?;

        for (name, view) in self
            .views()
            .into_iter()
            .filter(|(name, _)| nested::is_optimizer_state(name))
        {
            // A state that names its parameter has that one's stacked layers, which the model here has apart.
            let named = name
                .split_once(STATE_PREFIX)
                .and_then(|(_, rest)| rest.split_once('.'));
            let Some((state, parameter)) = named else {
                views.insert(name, view);
                continue;
            };
            let parted = torch_dist::whole(Views::from([(parameter.to_owned(), view)]));
            let parted =
                parted.map_err(|problem| Error::invalid(self.path(), problem).of_optimizer())?;
            views.extend(
                parted
                    .into_iter()
                    .map(|(own, view)| (format!("{STATE_PREFIX}{state}.{own}"), view)),
            );
        }
        let mut renamed = self.with_views(views)?;
        renamed.dict.state = self.state.clone();
        // Its model has no layout of `torch_dist` for the output to follow.
        renamed.format = Format::Safetensors;
        Ok(Some(renamed))
    }
}

//! Optimizers whose state names its parameters, on their way to Megatron.

use shardwright_reshard_io::{Error, ExportOptions, Trainer};

use crate::support::refused;
use crate::trainers::sample;
use crate::verl::exported;

#[test]
fn an_optimizer_that_megatron_would_continue_otherwise_is_refused() {
    for (name, cause) in [
        ("rates", "whose lr is 0.001 and 0.5"),
        (
            "steps",
            "2 steps for \"model.embed_tokens.weight\" and 1 for \"model.norm.weight\"",
        ),
        ("maximize", "maximize = True"),
        ("coupled", "decoupled_weight_decay = False"),
    ] {
        let file = sample("torch-other-adams/checkpoint").join(format!("{name}.pt"));
        let result = exported(&file, &ExportOptions::new(Trainer::Megatron));
        assert!(matches!(result, Err(Error::Optimizer(_))), "{name}");
        refused(result, &[cause]);
    }
}

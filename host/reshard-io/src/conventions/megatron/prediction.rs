//! Megatron's prediction layers, which saved files number on from the decoder's last layer.

use shardwright_families::ModelConfig;

use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::names::{self, Layer, PREDICTIONS, numbered};
use crate::view::Views;

/// Takes out the tensors whose names have this start.
fn take_all(views: &mut Views, start: &str) -> Views {
    let found =
        Vec::from_iter(names::parts_of(views, start).map(|(rest, _)| format!("{start}{rest}")));
    found
        .iter()
        .filter_map(|name| views.remove_entry(name))
        .collect()
}

/// Takes the tensors that only a prediction layer has out of `whole`, and returns them under their saved names.
/// The others stay, as layers of the decoder.
pub(super) fn take_for_saving(whole: &mut Views, known: &ModelConfig) -> Views {
    let layers = known.model().architecture().layers;
    let mut saved = Views::new();
    let own = take_all(whole, PREDICTIONS);
    for (name, view) in own {
        let saved_name = numbered(&name, PREDICTIONS).and_then(|(number, part)| {
            let mut names = known.prediction_names(number).into_iter();
            names
                .find(|(megatron, _)| *megatron == part)
                .map(|(_, saved)| saved)
        });
        match (saved_name, Layer::of(&name)) {
            (Some(name), _) => saved.insert(name, view),
            (None, Some((Layer::Prediction(number), part))) => whole.insert(
                Layer::Decoder(layers.saturating_add(number)).name(part),
                view,
            ),
            (None, _) => saved.insert(name, view),
        };
    }
    saved
}

/// How many prediction layers saved tensors have.
pub(crate) fn count(saved: &Views, known: &ModelConfig) -> u32 {
    let has = |number: &u32| {
        let start = known.in_prediction_layer(*number, "");
        let next = saved.range(start.clone()..).next();
        next.is_some_and(|(name, _)| name.starts_with(&start) && known.is_beside_the_decoder(name))
    };
    (0..).take_while(has).count() as u32
}

/// The opposite of [`take_for_saving`]: takes all of the prediction layers out of `saved`, and has `map` name the
/// parts that any layer has.
pub(super) fn take_for_megatron(
    saved: &mut Views,
    known: &ModelConfig,
    map: impl FnOnce(Views) -> Views,
) -> Views {
    let layers = known.model().architecture().layers;
    let (mut whole, mut inner) = (Views::new(), Views::new());
    for number in 0..count(saved, known) {
        for (part, name) in known.prediction_names(number) {
            whole.extend(
                saved
                    .remove(&name)
                    .map(|view| (names::beside_prediction(number, part), view)),
            );
        }
        let start = known.in_prediction_layer(number, "");
        inner.extend(take_all(saved, &start));
    }
    for (name, view) in map(inner) {
        match Layer::of(&name) {
            Some((Layer::Decoder(layer), part)) => {
                whole.insert(Layer::Prediction(layer - layers).name(part), view)
            }
            _ => whole.insert(name, view),
        };
    }
    whole
}

/// Each copy of the embedding or the head that published files have in a prediction layer, and its original.
pub(crate) fn copies(saved: &Views, known: &ModelConfig) -> Vec<(String, String)> {
    let head = known.head_name().filter(|head| saved.contains_key(head));
    let originals = [
        known.embedding_name(),
        head.unwrap_or(known.embedding_name()),
    ];
    let of_layer = |number| {
        known
            .prediction_copies(number)
            .into_iter()
            .zip(originals.clone())
    };
    (0..count(saved, known)).flat_map(of_layer).collect()
}

/// Megatron builds a prediction layer like the decoder's last, and only prints the tensors that it misses.
pub(crate) fn check(source: &Checkpoint, whole: &Views) -> Result<()> {
    let Some(last) = names::count_layers(whole).checked_sub(1) else {
        return Ok(());
    };
    let hidden = whole
        .get(names::EMBEDDING)
        .and_then(|view| view.shape.get(1).copied())
        .unwrap_or(0);
    let parts = |layer: Layer| {
        let all = names::parts_of(whole, &layer.name(""));
        Vec::from_iter(all.map(|(part, view)| (part.to_owned(), view.shape.to_vec())))
    };
    let model = parts(Layer::Decoder(last));
    for number in 0..names::count_predictions(whole) {
        let layer = Layer::Prediction(number);
        let own = parts(layer);
        let lacked = model.iter().find(|part| own.binary_search(part).is_err());
        let extra = own.iter().find(|part| model.binary_search(part).is_err());
        let beside = names::BESIDE_PREDICTION.into_iter().find_map(|part| {
            let name = names::beside_prediction(number, part);
            let shape = if part.starts_with("eh_proj") {
                vec![hidden, 2 * hidden]
            } else {
                vec![hidden]
            };
            whole
                .get(&name)
                .is_none_or(|view| *view.shape != *shape)
                .then_some(name)
        });
        if let Some(name) = lacked
            .or(extra)
            .map(|(part, _)| layer.name(part))
            .or(beside)
        {
            let problem = format!(
                "Megatron builds a prediction layer like the decoder's last, and by that {name:?} is missing, extra or \
                 of another shape"
            );
            return Err(Error::invalid(source.path(), problem));
        }
    }
    Ok(())
}

//! The serialised form is fixed, and reading validates.

use serde_json::{from_str, to_string};
use shardwright_reshard_math::{Dims, Layout, Mesh, Part, Region, Split, Window};

#[test]
fn a_stored_layout_round_trips() {
    let stored = concat!(
        r#"{"shape":[8,5],"mesh":[2,3,2],"splits":["#,
        r#"{"dim":0,"axis":0,"cut":{"fused":[{"len":4,"heads":null},{"len":4,"heads":1}]}},"#,
        r#"{"dim":1,"axis":1,"cut":{"padded":4}},{"dim":1,"axis":2,"cut":"chunks"}]}"#
    );
    let fused = Split::fused(0, 0, &[Part::even(4), Part::heads(4, 1)]).unwrap();
    let layout = crate::layout(
        &[8, 5],
        &[2, 3, 2],
        &[fused, Split::padded(1, 1, 4), Split::chunks(1, 2)],
    );
    assert_eq!(to_string(&layout).unwrap(), stored);
    assert_eq!(from_str::<Layout>(stored).unwrap(), layout);
    let window = layout.shard(7).unwrap().blocks().last().unwrap().window;
    assert_eq!(
        from_str::<Window>(&to_string(&window).unwrap()).unwrap(),
        window
    );
}

#[test]
fn invalid_values_are_refused() {
    assert!(from_str::<Mesh>("[2,0]").is_err());
    assert!(from_str::<Dims>("[1,1,1,1,1,1,1,1,1]").is_err());
    assert!(from_str::<Region>(r#"{"start":[0],"size":[]}"#).is_err());
    assert!(from_str::<Window>(r#"{"shape":[1],"region":{"start":[1],"size":[1]}}"#).is_err());
    assert!(
        from_str::<Layout>(
            r#"{"shape":[4],"mesh":[2],"splits":[{"dim":0,"axis":1,"cut":"chunks"}]}"#
        )
        .is_err()
    );
}

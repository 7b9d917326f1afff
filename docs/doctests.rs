//! Runs the Rust blocks of the manual. The command line's own tests run its shell blocks.

macro_rules! pages {
    ($($module:ident: $page:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!($page)]
            mod $module {}
        )*

        #[test]
        fn every_page_is_listed() {
            for entry in std::fs::read_dir(env!("CARGO_MANIFEST_DIR")).unwrap() {
                let name = entry.unwrap().file_name().into_string().unwrap();
                assert!(!name.ends_with(".md") || [$($page),*].contains(&name.as_str()), "{name}");
            }
        }
    };
}

pages! {
    readme: "../README.md",
    accelerators: "accelerators.md",
    any_layout: "any-layout.md",
    ascend: "ascend.md",
    checkpoints: "checkpoints.md",
    determinism: "determinism.md",
    embedding: "embedding.md",
    figures: "figures.md",
    groups: "groups.md",
    layouts: "layouts.md",
    megatron: "megatron.md",
    planning: "planning.md",
    python: "python.md",
    pytorch: "pytorch.md",
    runtime: "runtime.md",
    serving: "serving.md",
    trainers: "trainers.md",
}

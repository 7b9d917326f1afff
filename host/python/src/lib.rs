//! `shardwright._native`: the Rust crates, as the Python package needs them.
//!
//! Nothing here is public in Python, and nothing links to PyTorch. `_native.pyi` has the types.

mod arguments;
mod boxes;
mod checkpoint;
mod commands;
mod communicator;
mod leaves;
#[allow(unsafe_code)]
mod memory;
mod products;
mod schedule;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(commands::main, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_request, module)?)?;
    module.add_function(wrap_pyfunction!(commands::write_output, module)?)?;
    module.add_function(wrap_pyfunction!(boxes::box_moves, module)?)?;
    module.add_function(wrap_pyfunction!(boxes::dtensor_blocks, module)?)?;
    module.add_function(wrap_pyfunction!(boxes::intersect, module)?)?;
    module.add_function(wrap_pyfunction!(boxes::mesh_axes, module)?)?;
    module.add_function(wrap_pyfunction!(boxes::saved_mesh_axes, module)?)?;
    module.add_class::<boxes::Placements>()?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_function(wrap_pyfunction!(leaves::even_runs, module)?)?;
    module.add_class::<leaves::Handover>()?;
    module.add_class::<leaves::Pieces>()?;
    module.add_function(wrap_pyfunction!(products::product, module)?)?;
    module.add_function(wrap_pyfunction!(leaves::merges, module)?)?;
    module.add_function(wrap_pyfunction!(leaves::merge_stack, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::program, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::by_distance, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::conformance, module)?)?;
    let mismatch = module.py().get_type::<waiting::MismatchError>();
    module.add("MismatchError", mismatch)?;
    module.add_class::<communicator::Call>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<communicator::Transfer>()?;
    Ok(())
}

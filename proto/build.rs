use protobuf_codegen::{Codegen, Customize};

fn main() {
    println!("cargo::rerun-if-changed=messages");
    let mut names = vec!["runtime_options"];
    if std::env::var_os("CARGO_FEATURE_GRPC").is_some() {
        names.extend(["containerd", "cri", "kubernetes"]);
    }
    Codegen::new()
        .pure()
        .include("messages")
        .inputs(names.iter().map(|name| format!("messages/{name}.proto")))
        .customize(Customize::default().lite_runtime(true))
        .cargo_out_dir("generated")
        .run_from_script();
}

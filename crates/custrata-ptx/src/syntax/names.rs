//! The names that the ISA itself defines, whether or not we implement them.

pub(super) fn is_opcode(mnemonic: &str) -> bool {
    #[rustfmt::skip]
    let is_known = matches!(mnemonic,
        "abs" | "activemask" | "add" | "addc" | "alloca" | "and" | "applypriority" | "atom" | "bar"
        | "barrier" | "bfe" | "bfi" | "bfind" | "bmsk" | "bra" | "brev" | "brkpt" | "brx" | "call"
        | "clusterlaunchcontrol" | "clz" | "cnot" | "copysign" | "cos" | "cp" | "createpolicy"
        | "cvt" | "cvta" | "discard" | "div" | "dp2a" | "dp4a" | "elect" | "ex2" | "exit" | "fence"
        | "fma" | "fns" | "getctarank" | "griddepcontrol" | "isspacep" | "istypep" | "ld"
        | "ldmatrix" | "ldu" | "lg2" | "lop3" | "mad" | "mad24" | "madc" | "mapa" | "match" | "max"
        | "mbarrier" | "membar" | "min" | "mma" | "mov" | "movmatrix" | "mul" | "mul24" | "multimem"
        | "nanosleep" | "neg" | "not" | "or" | "pmevent" | "popc" | "prefetch" | "prefetchu"
        | "prmt" | "rcp" | "red" | "redux" | "rem" | "ret" | "rsqrt" | "sad" | "selp" | "set"
        | "setmaxnreg" | "setp" | "shf" | "shfl" | "shl" | "shr" | "sin" | "slct" | "sqrt" | "st"
        | "stackrestore" | "stacksave" | "stmatrix" | "sub" | "subc" | "suld" | "suq" | "sured"
        | "sust" | "szext" | "tanh" | "tcgen05" | "tensormap" | "testp" | "tex" | "tld4" | "trap"
        | "txq" | "vabsdiff" | "vabsdiff2" | "vabsdiff4" | "vadd" | "vadd2" | "vadd4" | "vavrg2"
        | "vavrg4" | "vmad" | "vmax" | "vmax2" | "vmax4" | "vmin" | "vmin2" | "vmin4" | "vote"
        | "vset" | "vset2" | "vset4" | "vshl" | "vshr" | "vsub" | "vsub2" | "vsub4" | "wgmma"
        | "wmma" | "xor"
    );
    is_known
}

pub(super) fn is_special_register(name: &str) -> bool {
    const FAMILIES: [&str; 7] =
        ["%lanemask_", "%clock", "%pm", "%envreg", "%globaltimer", "%cluster", "%reserved_smem_"];
    #[rustfmt::skip]
    let is_known = matches!(name,
        "%tid" | "%ntid" | "%ctaid" | "%nctaid" | "%laneid" | "%warpid" | "%nwarpid" | "%smid"
        | "%nsmid" | "%gridid" | "%nclusterid" | "%is_explicit_cluster" | "%total_smem_size"
        | "%aggr_smem_size" | "%dynamic_smem_size" | "%current_graph_exec"
    );
    is_known || FAMILIES.iter().any(|family| name.starts_with(family))
}

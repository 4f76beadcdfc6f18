# For the Snakefile. Paths start from the folder that Snakemake runs in.
participants: participants.tsv
id: participant_id
images: path  # the column of image paths, which start from the table's folder
mask: null  # an image, if only its non-zero voxels are wanted
formula: y ~ age + sex
tests: [age]
correct: fdr
out: derivatives

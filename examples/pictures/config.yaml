# yaml-language-server: $schema=../../jupyterlab_jobs/job-file.schema.json
name: pictures
desc: Draws a picture for each line of queries.txt
cmd: python main.py --input ${QUERIES}
env:
  python: auto
inputs:
  - queries.txt: QUERIES
outputs:
  - output_images.zip
cloud-instance-type: g1.1
